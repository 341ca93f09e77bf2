"""Objects to bytes and buffers and back. Knows nothing of scheduling."""
