"""Puts the tensors of a saved result where the call wants them. Each is a call of `torch.load`."""

import io
from collections.abc import Callable
from typing import Any

import torch

from nbgpu._devices import GPU_TYPE, torch_device


def load_onto(gpu: int | None, claim: Callable[[int], None], file: io.BytesIO, **_: object) -> Any:
    """Stands in for `torch.load` while a result is read. What was on a GPU goes to `gpu`."""

    def place(storage: Any, location: str) -> Any:
        if gpu is None or not location.startswith(GPU_TYPE):
            return storage
        claim(storage.nbytes())
        return storage.to(device=torch_device(gpu))

    return torch.load(file, map_location=place, weights_only=False)


def device_onto(gpu: int | None, *arguments: Any) -> Any:
    """Stands in for `torch.device`, so that a model's `self.device` stays where its weights are."""
    device = torch.device(*arguments)
    return torch_device(gpu) if device.type == GPU_TYPE else device
