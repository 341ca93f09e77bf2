"""What the notebook and a worker say to each other."""
