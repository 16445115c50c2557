"""Quantization methods. Each describes its weights as an `Encoding`."""
