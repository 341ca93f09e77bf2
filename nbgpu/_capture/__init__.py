"""Which names code needs, and what they are now. Knows nothing of workers."""
