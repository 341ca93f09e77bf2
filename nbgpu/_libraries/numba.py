"""Numba's compiled functions, which a worker's own import of the user's module makes again."""

from nbgpu._environment.modules.module_objects import JIT_PACKAGES
from nbgpu._files.library_files import OWNERS

JIT_PACKAGES.add("numba")
OWNERS.add("numba.core.caching")
