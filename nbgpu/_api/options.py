"""The options of a call, checked before anything runs."""

import dataclasses
import difflib
import math
import numbers
import operator
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from nbgpu._errors import OptionError
from nbgpu._numbers import is_whole


@dataclass(frozen=True)
class Options:
    keep_going: bool = False
    retries: int = 0
    timeout: float | None = None
    resume: bool = False
    checkpoint: "str | os.PathLike[str] | None" = None
    to: str | None = None
    seed: int | str | None = None
    isolate: bool = False
    background: bool = False
    quiet: bool = False

    @classmethod
    def parse(
        cls, given: Mapping[str, Any], where: str = "nbgpu.map", without: Collection[str] = ()
    ) -> "Options":
        for name in given:
            if name in without:
                raise OptionError(f"{where} has no option {name!r}. Use nbgpu.map for that.")
            if name in _FOR_WORKERS:
                raise OptionError(
                    f"{where} has no option {name!r}. Choose the workers with %gpu_pool or nbgpu.Pool."
                )
            if name not in _NAMES:
                close = difflib.get_close_matches(name, _NAMES, n=1)
                fix = f"Did you mean {close[0]!r}?" if close else f"It has: {', '.join(_NAMES)}."
                raise OptionError(f"{where} has no option {name!r}. {fix}")
        return cls(**given)

    @classmethod
    def for_map(cls, given: Mapping[str, Any]) -> "Options":
        """Those of a function's map, which has no name to find earlier results under."""
        options = cls.parse(given)
        if options.resume and options.checkpoint is None:
            raise OptionError(
                "resume=True needs a checkpoint. To fill in earlier Results, call their .retry()."
            )
        return options

    def __post_init__(self) -> None:
        if not (is_whole(self.retries) and self.retries >= 0):
            _refuse("retries", "a whole number, 0 or more", self.retries)
        is_time = isinstance(self.timeout, numbers.Real) and not isinstance(self.timeout, bool)
        if self.timeout is not None and not (is_time and 0 < self.timeout <= math.inf):
            _refuse("timeout", "a number of seconds above 0", self.timeout)
        if not (
            self.checkpoint is None or (isinstance(self.checkpoint, str | os.PathLike) and self.checkpoint)
        ):
            _refuse("checkpoint", "the path of a folder", self.checkpoint)
        if self.to is not None:
            object.__setattr__(self, "to", str(self.to))  # it may be a torch.device
            if self.to not in ("cpu", "cuda"):
                _refuse("to", "'cpu' or 'cuda'", self.to)
        if is_whole(self.seed):
            object.__setattr__(self, "seed", operator.index(self.seed))  # type: ignore[arg-type]
        elif self.seed not in (None, "off"):
            _refuse("seed", "a whole number or 'off'", self.seed)


_NAMES = [field.name for field in dataclasses.fields(Options)]
_FOR_WORKERS = {"gpus", "max_workers", "n_jobs", "num_workers", "per_gpu", "processes", "workers"}


def _refuse(name: str, wanted: str, value: object) -> None:
    raise OptionError(f"{name} must be {wanted}, not {value!r}.")
