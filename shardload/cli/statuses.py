"""The commands' exit statuses."""

FOUND_FAULT = 1
"""The command ran, and found a difference, a problem, or no layout that fits."""
USER_ERROR, INTERRUPTED = 2, 130
