"""transformers: its verbosity, whether it shows progress bars, and what its models and tokenizers keep."""

import importlib
import logging
import sys
from typing import Any

from nbgpu._environment.settings.adapter import Adapter, Settings, register
from nbgpu._files.library_files import OWNERS
from nbgpu._objects import traits
from nbgpu._transfer.pickling.pickler import RECORD, SEND, Pickler, reducer_for, reduces
from nbgpu._transfer.pickling.rebuilding import After
from nbgpu._util import PickledCall

_MODELS = "transformers.modeling_utils"
_RECORDABLE = "_CAN_RECORD_REGISTRY"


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


@reduces("transformers", "PreTrainedModel", SEND, RECORD)
def _reduce_model(pickler: Pickler, model: Any) -> Any:
    """Reduce a model as torch's module, and have the receiver's transformers learn what it can output.

    A model's constructor notes, in a table of the process, which layers give its hidden states and its
    attentions. Unpickling runs no constructor, and without that row `output_hidden_states=True` gives None.
    Versions that have no such table need nothing.
    """
    cls: Any = type(model)
    as_module = reducer_for(sys.modules["torch"].nn.Module, pickler.purpose)
    reduced = as_module(pickler, model) if as_module else NotImplemented
    if not hasattr(sys.modules[_MODELS], _RECORDABLE) or not getattr(cls, "_can_record_outputs", None):
        return reduced
    parts = model.__reduce_ex__(5) if reduced is NotImplemented else reduced
    make, arguments, state, items, pairs, setter = (*parts, None, None, None, None)[:6]
    # A loop's checkpoint keeps this pickle, so it names nothing of nbgpu, and opens without the table too.
    table = PickledCall(getattr, PickledCall(importlib.import_module, _MODELS), _RECORDABLE, {})
    outputs = PickledCall(getattr, cls, "_can_record_outputs", None)
    add_row = PickledCall(dict.__setitem__, table, PickledCall(str, cls), outputs)
    return make, arguments, state, items, pairs, After([add_row], setter or cls.__setstate__)


@traits.CACHES.register("transformers", "PreTrainedTokenizerBase ProcessorMixin")
def _is_set_for_each_text(tokenizer: object, name: str) -> bool:
    return name == "_in_target_context_manager"


@traits.CACHES.register("transformers", "Pipeline")
def _is_call_count(pipeline: object, name: str) -> bool:
    """The count only decides when a hint about batches is logged."""
    return name == "call_count"


OWNERS.add("transformers.dynamic_module_utils")
