"""Numba's compiled functions, which a worker's own import of the user's module makes again."""

from nbgpu._environment.modules.module_objects import JIT_PACKAGES

JIT_PACKAGES.add("numba")
