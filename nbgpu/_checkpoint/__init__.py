"""Saves a call's results in a folder, and finds them after a restart. docs/checkpoints.md has the format.

    checkpoint = Checkpoint("runs", recipe(body, None, variables), seed, seed_given=False, resume=False)
    keys = checkpoint.keys(items)
    finished = checkpoint.load(keys, device=None)   # by position; the other items must run
    checkpoint.save(keys[3], value)

A saved result may be reused if two questions have the answer yes:

- Is it the same call? A `Recipe` (recipes.py) has the call's code and its plain settings, and `Details`
  (details.py) the small values inside other objects. The folder's manifest (folder.py) holds both.
- Is it the same item? Its *key* (keys.py) is a digest of its content, and names the result's file.

`pickles.py` writes that file, `item_files.py` the item's metrics and text, and `files.py` makes each write
whole or absent. Folders of earlier releases must be reused, so keys, recipes and details must never change
for an equal call. That is why these files have traversals of their own. This folder knows nothing of workers.
"""

from nbgpu._checkpoint.details import Details, details, details_of_step, with_surroundings
from nbgpu._checkpoint.folder import Checkpoint
from nbgpu._checkpoint.recipes import Recipe, recipe

__all__ = ["Checkpoint", "Details", "Recipe", "details", "details_of_step", "recipe", "with_surroundings"]
