"""Objects to pickles and back."""

# ruff: noqa: F401
from nbgpu._transfer.pickling import definitions, gpu_numbers, managers, standard, type_hints
