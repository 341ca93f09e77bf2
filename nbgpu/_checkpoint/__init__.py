"""Results saved in a folder, in the format of docs/checkpoints.md. Knows nothing of workers."""

from nbgpu._checkpoint.folder import Checkpoint
from nbgpu._checkpoint.recipes import Recipe, recipe

__all__ = ["Checkpoint", "Recipe", "recipe"]
