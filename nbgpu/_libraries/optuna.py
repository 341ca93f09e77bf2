"""Optuna: its verbosity, and the private names that `nbgpu.optimize` needs to stand in for its loop."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from nbgpu._environment.settings.adapter import Adapter, Settings, register
from nbgpu._objects import traits
from nbgpu._util.errors import Error
from nbgpu._util.libraries import private

IDS = ("_study_id", "_trial_id")
STORAGE = "_storage"
"""Attributes of a study and a trial that Optuna's own functions read, as `upload_artifact` does."""

traits.WRITERS.include("optuna", "Study")


@register
class Optuna(Adapter):
    name = "optuna"
    loggers = ("optuna",)

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._logger: logging.Logger = module.logging.get_logger("optuna")

    def read(self) -> Settings:
        return {"verbosity": self._logger.level}

    def write(self, name: str, value: Any) -> None:
        self.module.logging.set_verbosity(value)


@contextlib.contextmanager
def optimizing(study: Any) -> Iterator[None]:
    """Let `study.stop()` work, which samplers call too. Optuna has no public way outside its own loop."""
    if private(study, "_thread_local.in_optimize_loop"):
        raise Error("This study is being optimized already. Call nbgpu.optimize outside its callbacks.")
    is_stopped(study)  # Assigning a flag that has been renamed would raise nothing.
    study._stop_flag, study._thread_local.in_optimize_loop = False, True
    try:
        yield
    finally:
        study._thread_local.in_optimize_loop = False


def is_stopped(study: object) -> bool:
    return bool(private(study, "_stop_flag"))
