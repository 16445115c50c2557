"""Building and sharing out transformers' models."""
