"""Opening a checkpoint, and reading its weights."""
