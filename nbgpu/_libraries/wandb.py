"""Weights & Biases. Its open run is not carried, so code that looks for it in a worker gets a warning."""

import sys
from typing import Any

from nbgpu._environment import to_notebook
from nbgpu._environment.settings.adapter import Adapter, Settings, register
from nbgpu._files.library_files import OWNERS
from nbgpu._objects import traits

_OF_THE_RUN = ("run", "log", "config", "summary")
_WARNING = (
    "The notebook's Weights & Biases run is not open in the workers, so `wandb.log` and `wandb.run` "
    "do not reach it. Keep it in a variable, `run = wandb.init()`, and call `run.log(...)` in the item. "
    "On a Ray cluster, return the numbers and log them in the notebook."
)


@register
class Wandb(Adapter):
    """A worker does not join the run unasked: a `wandb.init()` of its own would then try to finish it."""

    name = "wandb"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._names = vars(module)
        self._hidden: dict[str, object] = {}
        self._fallback = self._names.get("__getattr__")

    def read(self) -> Settings:
        run = self._names.get("run")
        has_joined = run is not None and vars(run).get("_is_attached", False)
        return {"joined run": has_joined, "open run": run is not None or "run" not in self._names}

    def write(self, name: str, value: Any) -> None:
        if name == "joined run":
            if not value:
                self._leave()
        elif self._names.get("run") is None:  # A run of the worker's own stays.
            self._names.update({key: each for key, each in self._hidden.items() if key not in self._names})
            self._hidden = {key: self._names.pop(key) for key in _OF_THE_RUN} if value else {}
            self._names["__getattr__"] = self._look_up

    def _leave(self) -> None:
        """Let go of the notebook's run, which an item has joined by using its copy."""
        state = self.module.sdk.wandb_setup.singleton()
        for run in [each for each in state._active_runs if each._is_attached]:
            state.remove_active_run(run)
        self.module.sdk.lib.module.unset_globals()

    def _look_up(self, name: str) -> object:
        """The module's `__getattr__`, which Python calls for the names that are hidden."""
        if name in self._hidden:
            if sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] != "wandb":
                to_notebook.warn(_WARNING)
            return self._hidden[name]
        if self._fallback is None:
            raise AttributeError(f"module 'wandb' has no attribute {name!r}")
        return self._fallback(name)


traits.TRACKER_MODULES.add("wandb")
traits.WRITERS.include("wandb", "Run Table")
OWNERS.add("wandb")
