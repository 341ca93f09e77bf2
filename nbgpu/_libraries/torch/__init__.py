"""torch. It has more to tell than one file holds, so it has a folder, of which every file is loaded.

None of them imports torch at its top: a whole loop uses `settings.py` in a notebook that may have no torch.
The few private names that the core itself needs to read a tensor are in `_util/torch_internals.py`.
"""

import importlib
import pkgutil

for _file in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_file.name}")
