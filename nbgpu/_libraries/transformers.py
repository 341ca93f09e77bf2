"""transformers: its verbosity, whether it shows progress bars, and a flag of its tokenizers."""

import logging
from typing import Any

from nbgpu._environment.settings.adapter import Adapter, Settings, register
from nbgpu._objects import traits


@register
class Transformers(Adapter):
    name = "transformers"
    loggers = ("transformers",)

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._logging = module.logging
        self._logger: logging.Logger = module.logging.get_logger("transformers")

    def read(self) -> Settings:
        return {"verbosity": self._logger.level, "progress bars": self._logging.is_progress_bar_enabled()}

    def write(self, name: str, value: Any) -> None:
        if name == "verbosity":
            self._logging.set_verbosity(value)
        elif value:
            self._logging.enable_progress_bar()
        else:
            self._logging.disable_progress_bar()

    def variable(self, name: str) -> str:
        return "TRANSFORMERS_VERBOSITY" if name == "verbosity" else "HF_HUB_DISABLE_PROGRESS_BARS"


@traits.CACHES.register("transformers", "PreTrainedTokenizerBase ProcessorMixin")
def _is_set_for_each_text(tokenizer: object, name: str) -> bool:
    return name == "_in_target_context_manager"
