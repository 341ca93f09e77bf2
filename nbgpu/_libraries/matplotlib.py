"""matplotlib's `rcParams`, which is where a style goes too. A worker keeps its own backend."""

from collections.abc import Callable
from typing import Any

from nbgpu._environment.settings.adapter import Adapter, Settings, register

_OF_THE_BACKEND = {"backend", "backend_fallback", "interactive"}


@register
class Matplotlib(Adapter):
    """Uses `rcParams` as the plain dict that it is built on. Its own methods may start a backend."""

    name = "matplotlib"

    def read(self) -> Settings:
        return {name: value for name, value in self._all().items() if name not in _OF_THE_BACKEND}

    def write(self, name: str, value: Any) -> None:
        if name == "image.cmap" and isinstance(value, dict):
            [(value, colours)] = value.items()
            if value not in self.module.colormaps:  # Its library must remain free to register that name.
                value = f"{value} (from the notebook)"
                self.module.colormaps._cmaps[value] = colours
        dict.__setitem__(self.module.rcParams, name, _copy(value))

    def watch(self) -> Callable[[], bool]:
        params, values = self.module.rcParams, self._all()
        return lambda: dict.__eq__(params, values)

    def for_worker(self, name: str, value: Any) -> Any:
        """The colour map along with its name, if another library has registered it, as seaborn does."""
        if name != "image.cmap" or not isinstance(value, str):
            return value
        known = self.module.colormaps
        return {value: known[value]} if value in known and value not in known._builtin_cmaps else value

    def _all(self) -> Settings:
        return {name: _copy(value) for name, value in dict.items(self.module.rcParams)}


def _copy(value: object) -> object:
    return list(value) if type(value) is list else value  # A list of fonts is often changed in place.
