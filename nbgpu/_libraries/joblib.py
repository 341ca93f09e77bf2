"""joblib's `Memory`, whose store any number of processes may use."""

from nbgpu._files.library_files import OWNERS

OWNERS.update(["joblib.memory", "joblib._store_backends"])
