"""torch's settings, as `torch_settings.py` lists them."""

from collections.abc import Callable
from typing import Any

from nbgpu._devices import GPU_TYPE
from nbgpu._environment.settings import torch_settings
from nbgpu._environment.settings.adapter import Adapter, Settings, register


@register
class Torch(Adapter):
    name = "torch"
    decisive = ("dtype", "autocast cpu", f"autocast {GPU_TYPE}")
    unsent = ("threads",)

    def read(self) -> Settings:
        return torch_settings.read(self.module)

    def write(self, name: str, value: Any) -> None:
        torch_settings.write(self.module, {name: value})

    def watch(self) -> Callable[[], bool]:
        read = torch_settings.quick_reader(self.module)
        values = read()
        return lambda: read() == values
