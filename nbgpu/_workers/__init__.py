"""Finds GPUs, and starts, watches and ends worker processes. Knows nothing of what items mean."""
