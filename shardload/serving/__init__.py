"""Updating inference servers that come and go: `Servers` on the trainer, and an `UpdateReceiver` in each worker."""
