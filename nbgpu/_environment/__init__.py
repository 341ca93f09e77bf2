"""The notebook's settings, read there and applied in a worker.

To add a library's setting, extend its file (`torch_settings.py`). A new library gets a file of its own,
which `context.py` reads in the notebook and `surroundings.py` applies in the worker.
"""
