"""The module names and config keys of the families that do not use Llama's. The rows of the family table share them."""

from collections.abc import Mapping
from typing import Any


def _named(**usual: str) -> dict[str, str]:
    """Return aliases, given each usual name with the others that it may have."""
    return {own: name for name, others in usual.items() for own in others.split()}


def _within(block: str, **usual: str) -> dict[str, str]:
    return {f"{block}.{own}": f"{block}.{name}" for own, name in _named(**usual).items()}


def _keys(**usual: str) -> dict[str, tuple[str, ...]]:
    """Return the spellings to try for each key, of which the usual one is the last."""
    return {name: (*others.split(), name) for name, others in usual.items()}


MISTRAL = {
    **_named(embed_tokens="tok_embeddings", lm_head="output", self_attn="attention"),
    **_within("self_attn", q_proj="wq", k_proj="wk", v_proj="wv", o_proj="wo", q_a_proj="wq_a", q_b_proj="wq_b"),
    **_within("self_attn", kv_a_proj_with_mqa="wkv_a_with_mqa", kv_b_proj="wkv_b"),
    **_within("self_attn", q_a_layernorm="q_a_norm", kv_a_layernorm="kv_a_norm"),
}
DEEPSEEK_V4 = {
    **_named(embed_tokens="embed", lm_head="head", self_attn="attn"),
    **_within("self_attn", q_a_proj="wq_a", q_b_proj="wq_b"),
}
GPT_OSS = _named(layers="block", embed_tokens="embedding", lm_head="unembedding", self_attn="attn")
BAILING = _named(embed_tokens="word_embeddings", self_attn="attention", o_proj="dense")
BACKBONE = _named(model="backbone", embed_tokens="embeddings", norm="norm_f")
ERGO = _within("shared_experts", post_norm="norm")
INKLING = {
    **_named(embed_tokens="embed", lm_head="unembed", self_attn="attn"),
    **_within("self_attn", q_proj="wq_du", k_proj="wk_dv", v_proj="wv_dv", r_proj="wr_du", o_proj="wo_ud"),
}
GPT = {
    **_named(model="transformer gpt_neox gpt_neox_japanese", layers="h blocks"),
    **_named(embed_tokens="wte word_embeddings embed_in tokens_embed", lm_head="embed_out"),
    **_named(norm="ln_1 ln_2 ln_attn ln_mlp ln_f norm_f final_layer_norm final_layernorm"),
    **_named(self_attn="attn attention self_attention"),
}
UP_DOWN = {
    "ffn": "mlp",
    **_within("mlp", gate_proj="c_fc_0", up_proj="dense_h_to_4h c_fc c_fc_1 fc_in fc1"),
    **_within("mlp", down_proj="dense_4h_to_h c_proj fc_out fc2"),
}

MISTRAL_KEYS = {
    "hidden_size": "dim",
    "num_hidden_layers": "n_layers",
    "intermediate_size": "hidden_dim",
    "num_attention_heads": "n_heads",
    "num_key_value_heads": "n_kv_heads",
    "tie_word_embeddings": "tied_embeddings",
    "num_experts": "moe.num_experts",
    "moe_intermediate_size": "moe.expert_hidden_dim",
    "n_shared_experts": "moe.num_shared_experts",
}
GPT_KEYS = _keys(
    hidden_size="n_embd n_embed d_model",
    num_hidden_layers="n_layer n_layers num_layers",
    num_attention_heads="n_head n_heads num_heads",
    num_key_value_heads="attn_config.kv_n_heads",
    num_experts="ffn_config.moe_num_experts",
)
STEP_KEYS = _keys(num_key_value_heads="num_attention_groups")
MAMBA2_KEYS = _keys(
    mamba_n_heads="mamba_num_heads num_heads", mamba_n_groups="n_groups", mamba_d_state="ssm_state_size state_size"
)
NEMOTRON_H_KEYS = MAMBA2_KEYS | {"head_dim": ("head_dim", "attention_head_dim")}


def _falcon_kv_heads(config: Mapping[str, Any]) -> Any:
    if config.get("new_decoder_architecture"):
        return config.get("num_kv_heads") or config.get("num_key_value_heads")
    return 1 if config.get("multi_query", True) else None


def _mimo_chunks(config: Mapping[str, Any]) -> Any:
    """Sliding layers have as many chunks as the others, although they may have more KV heads."""
    return config.get("num_key_value_heads")


FALCON_KEYS: dict[str, Any] = {**GPT_KEYS, "num_key_value_heads": _falcon_kv_heads}
MIMO_KEYS = {"qkv_chunks": _mimo_chunks}
