"""Exit statuses that several commands share."""

DIFFERENT = 1
"""The command ran, and found that values differ."""
USER_ERROR, INTERRUPTED = 2, 130
