"""Building transformers models, and dividing them among ranks."""
