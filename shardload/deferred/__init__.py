"""Torch tensors with no data, which an engine cuts with its own code. Their copies are gathered into programs."""
