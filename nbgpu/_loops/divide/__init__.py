"""Divides a `for` loop into work, which runs in the workers, and bookkeeping, which stays in the notebook."""
