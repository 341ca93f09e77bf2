"""The open run of Weights & Biases."""

from nbgpu._environment.libraries.adapter import Adapter, Settings


class Wandb(Adapter):
    name = "wandb"

    def read(self) -> Settings:
        return {}
