"""scikit-learn's configuration."""

from typing import Any

from nbgpu._environment.settings.adapter import Adapter, Settings, register


@register
class Sklearn(Adapter):
    name = "sklearn"
    decisive = ("transform_output",)

    def read(self) -> Settings:
        config: Settings = self.module.get_config()
        return config

    def write(self, name: str, value: Any) -> None:
        self.module.set_config(**{name: value})

    def variable(self, name: str) -> str:
        return f"SKLEARN_{name.upper()}"
