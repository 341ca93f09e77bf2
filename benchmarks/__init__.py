"""nbgpu and its peers on the same work. See `python -m benchmarks --help`."""
