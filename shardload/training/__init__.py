"""`from_pretrained`: transformers models that are divided among ranks, and that run, train and save."""
