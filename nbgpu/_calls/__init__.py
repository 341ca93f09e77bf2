"""Prepares and runs calls. Add a call's option in `options.py`, and a pool's in `pool_options.py`."""
