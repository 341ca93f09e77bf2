"""The public functions and classes, thin over `_calls`. To add an option, see `_calls/options.py`."""
