"""Makes the changes in the notebook's objects that a pass has made in its copies, and finds those objects."""

import functools
import pkgutil
import sys
from typing import Any

from nbgpu import _devices as devices
from nbgpu._loops.replay.work_variables import WorkVariables
from nbgpu._objects.ledger import Path
from nbgpu._objects.parts import Shallow, part_at, read_shallow
from nbgpu._objects.patches import apply_delta, apply_patch


class Patcher:
    """Applies the patches of one round. `gpu` is where the passes' values land.

    A record's paths lead through the objects as they were sent, so it remembers those that it changes.
    """

    def __init__(self, namespace: dict[str, Any], variables: WorkVariables, gpu: int | None) -> None:
        self._namespace, self._variables, self._gpu = namespace, variables, gpu
        self._first_states: dict[int, tuple[object, Shallow]] = {}
        self._first_globals: dict[str, object] = {}

    def variable(self, name: str) -> Any:
        """A module or a class that the loop reaches, but does not name, goes by its import path."""
        if ":" in name:
            return pkgutil.resolve_name(name)
        return self._first_globals.get(name, self._namespace.get(name))

    def object_at(self, path: Path) -> Any:
        return self.follow(self.variable(str(path[0])), path[1:])

    def follow(self, value: object, steps: Path) -> Any:
        """The object to which some selectors lead."""
        states = self._first_states
        return functools.reduce(
            lambda at, step: part_at(at, step, states.get(id(at), (0, None))[1]), steps, value
        )

    def apply(self, kind: str, target: Any, state: Any, name: str) -> None:
        """Apply one patch. `name` is the variable that holds its target, if one does."""
        variables = self._variables
        if kind == "object":
            apply_patch(target, state)
        elif kind == "assign" and target is None:
            self._assign_globals(*state[:2])
        elif kind == "assign":
            self._remember(target)
            with variables.patching(target, name):
                apply_delta(target, state)
        elif kind in ("mode", "place"):
            if _set_mode(target, state) if kind == "mode" else _move(target, self._gpu, *state):
                variables.accept(target)
        else:
            variables.exempt(target)
            if kind == "model":
                self._remember(target)
                apply_patch(target, state)
            elif kind == "gradient":
                target.grad = None if state is None else state.to(target.device)
            else:
                target.load_state_dict(state, strict=False)

    def _remember(self, target: object) -> None:
        if id(target) not in self._first_states:
            self._first_states[id(target)] = target, read_shallow(target)

    def _assign_globals(self, values: dict[str, object], removed: list[str]) -> None:
        for name in (*values, *removed):
            self._first_globals.setdefault(name, self._namespace.pop(name, None))
        self._namespace.update(values)
        self._variables.accept_names([*values, *removed])


def _set_mode(network: Any, flags: list[bool]) -> bool:
    """Give each part of a network its `training` flag. Say whether that has changed anything."""
    others = [
        (part, flag) for part, flag in zip(network.modules(), flags, strict=True) if part.training != flag
    ]
    for part, flag in others:
        part.training = flag
    return bool(others)


def _move(network: Any, gpu: int | None, device: str, dtype: str | None) -> bool:
    """Move a network to a kind of device, and a dtype. Say whether that has changed anything."""

    def places() -> list[tuple[Any, Any]]:
        return [(each.device, each.dtype) for each in (*network.parameters(), *network.buffers())]

    torch, before = sys.modules["torch"], places()
    # A cluster's notebook may have no GPU.
    is_possible = device and (device != devices.GPU_TYPE or devices.is_available())
    place = devices.torch_device(gpu) if device == devices.GPU_TYPE and gpu is not None else device
    is_there = all(each.type == device for each, _ in before)  # A model on several GPUs keeps its split.
    moves = is_possible and not is_there
    torch.nn.Module.to(network, device=place if moves else None, dtype=dtype and getattr(torch, dtype))
    return before != places()
