"""The options in `jax.config`, as the `with` blocks around a call have them."""

import operator
from collections.abc import Callable
from typing import Any

from nbgpu._environment.modules.module_objects import JIT_PACKAGES
from nbgpu._environment.patches import tables
from nbgpu._environment.settings.adapter import Adapter, Settings, register
from nbgpu._files.library_files import OWNERS

_value_of = operator.attrgetter("value")


@register
class Jax(Adapter):
    name = "jax"
    decisive = ("jax_enable_x64", "jax_default_matmul_precision")

    def read(self) -> Settings:
        values = dict(self.module.config.values)
        values.pop("jax_transfer_guard", None)  # It only sets three other options.
        return values

    def write(self, name: str, value: Any) -> None:
        if name in self.module.config.values:  # A part of JAX defines its options when it is imported.
            self.module.config.update(name, value)

    def watch(self) -> Callable[[], bool]:
        holders = getattr(self.module.config, "_value_holders", None)
        if holders is None:
            return super().watch()
        values = list(map(_value_of, holders.values()))
        return lambda: list(map(_value_of, holders.values())) == values

    def for_worker(self, name: str, value: Any) -> Any:
        """The kind of the default device, as a worker has devices of its own."""
        return getattr(value, "platform", value) if name == "jax_default_device" else value

    def variable(self, name: str) -> str:
        return name.upper()


tables.SETTINGS.append(r"jax\.config")
JIT_PACKAGES.update(["jax", "jaxlib"])
OWNERS.update(["jax._src.compilation_cache", "jax._src.lru_cache"])
