"""The precision and the image format of Keras 3."""

from typing import Any

from nbgpu._environment.settings.adapter import Adapter, Settings, register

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
