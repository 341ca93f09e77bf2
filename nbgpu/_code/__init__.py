"""Compiles cell bodies, and finds out which names code uses. Knows nothing of values or workers."""
