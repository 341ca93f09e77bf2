"""Results saved in a folder, in the format of docs/checkpoints.md. Knows nothing of workers."""

from nbgpu._checkpoint.details import Details, details, details_of_step, with_surroundings
from nbgpu._checkpoint.folder import Checkpoint
from nbgpu._checkpoint.recipes import Recipe, recipe

__all__ = ["Checkpoint", "Details", "Recipe", "details", "details_of_step", "recipe", "with_surroundings"]
