"""Reads and sets the states of the global random generators, in a form that a record can store."""

import random
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from nbgpu import _devices as devices
from nbgpu._devices import host

STREAMS = "<streams>"  # the key among an event's settings
GENERATORS = ("random", "numpy", "torch", "gpu")


def states_of(generators: Iterable[str]) -> dict[str, Any]:
    """The state of each that has been set up. Equal states are equal values."""
    numpy_random, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
    states: dict[str, Any] = {}
    for name in generators:
        if name == "random":
            states[name] = random.getstate()
        elif name == "numpy" and numpy_random:
            state = numpy_random.get_state(legacy=False)
            if state["bit_generator"] == "MT19937":
                key, position = state["state"]["key"], state["state"]["pos"]
                states[name] = key.tobytes(), position, state["has_gauss"], state["gauss"]
        elif name == "torch" and torch:
            states[name] = _content(torch.get_rng_state())
        elif name == "gpu" and torch:  # Until CUDA starts, all that they have is the seed.
            states[name] = [
                _content(each.get_state()) for each in devices.generators()
            ] or torch.initial_seed()
    return states


def set_states(states: Mapping[str, Any]) -> None:
    """Give the generators these states. All GPUs that have none take the first one's."""
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    for name, state in states.items():
        if name == "random":
            random.setstate(state)
        elif name == "numpy" and numpy:
            numpy.random.set_state(("MT19937", numpy.frombuffer(state[0], "uint32"), *state[1:]))
        elif name == "torch" and torch:
            torch.set_rng_state(_tensor(state))
        elif name == "gpu" and isinstance(state, int) and torch:
            devices.seed(state)
        elif name == "gpu" and torch:
            for at, generator in enumerate(devices.generators()):
                generator.set_state(_tensor(state[at if at < len(state) else 0]))


def _content(state: Any) -> bytes:
    return bytes(host.at(state.data_ptr(), len(state)))


def _tensor(content: bytes) -> Any:
    torch = sys.modules["torch"]
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)
