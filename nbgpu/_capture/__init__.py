"""A snapshot of what code needs from the notebook: globals, context and seeds. Knows nothing of workers."""
