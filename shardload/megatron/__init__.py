"""Megatron-core's keys, settings and sharded tensors, in Hugging Face's terms. Megatron itself is never imported."""
