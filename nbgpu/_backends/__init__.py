"""Starts and watches workers, here or on Ray. A new place for them is a folder that meets `interface.py`."""
