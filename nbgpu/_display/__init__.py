"""Progress, output and tables. Knows nothing of how events were made."""
