"""Keras 3: its precision and its image format, and what `predict` keeps on a model."""

from typing import Any

from nbgpu._environment.settings.adapter import Adapter, Settings, register
from nbgpu._objects import traits
from nbgpu._transfer.pickling.pickler import RECORD, SEND, Pickler, as_usual, reduces

_OPTIONS = ("floatx", "epsilon", "image_data_format", "x64_mode", "backend")


@register
class Keras(Adapter):
    name = "keras"
    decisive = ("floatx", "dtype_policy")

    @classmethod
    def suits(cls, module: object) -> bool:
        return super().suits(module) and int(module.__version__.partition(".")[0]) >= 3  # type: ignore[attr-defined]

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._config = module.config
        self._state = module.src.backend.common.global_state
        self._getters = {name: get for name in _OPTIONS if (get := getattr(module.config, name, None))}

    def read(self) -> Settings:
        values = {name: get() for name, get in self._getters.items()}
        # Until its first use the policy follows `floatx`, and `dtype_policy()` would be that use.
        policy = self._state.get_global_attribute("dtype_policy")
        return {**values, "dtype_policy": values["floatx"] if policy is None else policy.name}

    def write(self, name: str, value: Any) -> None:
        if name == "backend":
            raise ValueError(
                f"Keras was imported here with {self._config.backend()}; KERAS_BACKEND chooses it"
            )
        if name == "dtype_policy" and value == self._config.floatx():
            self._state.set_global_attribute(name, None)
        else:
            getattr(self._config, f"set_{name}")(value)

    def variable(self, name: str) -> str:
        return f"KERAS_{name.upper()}"


@reduces("keras", "Model", SEND)
def _reduce_model(pickler: Pickler, model: Any) -> Any:
    """Reduce a model with the flags that tell which of its layers have been called.

    Keras pickles a model by saving it, which drops them, so every pass of a loop would seem to change the
    model. They are no cache: `export` refuses a model that has never been called.
    """
    reduced = model.__reduce_ex__(5)
    if len(reduced) != 2 or "_called" not in vars(model):  # A subclass's own pickle, or another version.
        return reduced
    return *reduced, [layer._called for layer in model._flatten_layers()], None, None, _mark_as_called


def _mark_as_called(model: Any, flags: list[bool]) -> None:
    for layer, was_called in zip(model._flatten_layers(), flags, strict=False):
        layer._called = layer._called or was_called


reduces("keras", "Model", RECORD)(as_usual)


@traits.CACHES.register("keras", "Model")
def _is_made_by_predict(model: object, name: str) -> bool:
    """`predict` builds its step function on first use, and clears its stop flag before every run."""
    return name in ("predict_function", "stop_predicting")
