"""Optuna's verbosity."""

import logging
from typing import Any

from nbgpu._environment.settings.adapter import Adapter, Settings, register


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
