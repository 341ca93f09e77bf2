"""pandas' options."""

import warnings
from collections.abc import Callable
from typing import Any

from nbgpu._environment.settings.adapter import Adapter, Settings, register


@register
class Pandas(Adapter):
    name = "pandas"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._config = module._config.config
        self._tree = self._config._global_config  # `get_option` is slow, and warns of deprecated options

    def read(self) -> Settings:
        return _flat(self._tree, "")

    def write(self, name: str, value: Any) -> None:
        if name == "plotting.backend":  # `set_option` would import it.
            self._tree["plotting"]["backend"] = value
        elif name in self._config._registered_options:  # Another library may add its own later.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # The notebook has been told of a deprecation.
                self.module.set_option(name, value)

    def watch(self) -> Callable[[], bool]:
        tree, copy = self._tree, _copy(self._tree)
        return lambda: tree == copy


def _flat(tree: Settings, prefix: str) -> Settings:
    values: Settings = {}
    for key, value in tree.items():
        if type(value) is dict:
            values |= _flat(value, f"{prefix}{key}.")
        else:
            values[prefix + key] = value
    return values


def _copy(tree: Settings) -> Settings:
    return {key: _copy(value) if type(value) is dict else value for key, value in tree.items()}
