"""The notebook's settings, read there and applied in a worker.

`context.py` reads them, and `surroundings.py` applies them. To carry the settings of another library,
give it a file in `libraries/`.
"""
