"""The catalog of a checkpoint's weights, and the authority for their shapes."""
