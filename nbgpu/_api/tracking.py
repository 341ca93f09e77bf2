"""`nbgpu.log` and `nbgpu.item`: what an item's own code calls."""

import sys
from typing import Any

from nbgpu._tracking import current
from nbgpu._tracking.current import ItemInfo


def log(step: Any = None, **numbers: Any) -> None:
    """Record metrics of the running item, for the panel's curves and `Results.history()`.

    Outside an item it does nothing.

    Args:
        step: Where the point lies on a curve. Default: how often the item has called `log` before.
        numbers: The metrics by name: numbers, or tensors of one element. A None is left out.
            The call does not wait for the GPU that holds a tensor.
    """
    if (running := current.running) is None:
        return
    compiler = getattr(sys.modules.get("torch"), "compiler", None)
    if compiler is not None and compiler.is_compiling():
        # torch.compile is to break its graph here, and trace no further.
        compiler.disable(running.log)(step, numbers)
    else:
        running.log(step, numbers)


def item() -> ItemInfo | None:
    """Return the running item, with its `index`, `attempt` and `dir`. Outside an item, None."""
    running = current.running
    return None if running is None else running.info()
