"""Does a pass's bookkeeping in the notebook, from its record."""

import collections
import contextlib
import functools
import pkgutil
import sys
from collections.abc import Container, Iterator, Mapping
from time import perf_counter
from typing import Any, NamedTuple

from nbgpu import _devices as devices
from nbgpu._capture.guard import Guard
from nbgpu._checkpoint.keys import keys_of
from nbgpu._libraries.torch import settings as torch_settings
from nbgpu._loops.divide.operands import OPERANDS
from nbgpu._loops.divide.program import JUMP, Program, Step
from nbgpu._loops.divide.refusals import quoted, refusal
from nbgpu._loops.event_pickles import open_event, with_lost_history
from nbgpu._loops.records import END, Record
from nbgpu._loops.replay.exposure import ExposureCheck
from nbgpu._loops.replay.grid import Targets
from nbgpu._objects.ledger import Path, label
from nbgpu._objects.parts import Shallow, part_at, read_shallow
from nbgpu._objects.patches import apply_patch
from nbgpu._tracking.current import ItemInfo
from nbgpu._tracking.numbers import as_number, as_step
from nbgpu._tracking.tracker import Tracker
from nbgpu._util.errors import Error, TransferError, type_and_text

_OWN_NAMES = (OPERANDS, JUMP, "<once>")


class ReplayedPass(NamedTuple):
    """What `nbgpu.log` and `nbgpu.item` take for the running item while a pass's bookkeeping is replayed."""

    tracker: Tracker
    position: int

    def info(self) -> ItemInfo:
        tracker, index = self
        return ItemInfo(index, tracker.attempts.get(index, 0), tracker.folder(index))

    def log(self, step: object, numbers: Mapping[str, object]) -> None:
        tracker, index = self
        if step is None:
            history = tracker.histories.get(index)
            step = history.attempts.count(tracker.attempts.get(index, 0)) if history else 0
        values = {name: as_number(name, value) for name, value in numbers.items() if value is not None}
        tracker.add_from_notebook(index, (as_step(step), values))


class Replayer:
    """Applies records to the notebook: binds their names, patches its objects, and runs their steps."""

    def __init__(
        self, program: Program, namespace: dict[str, Any], guard: Guard[str], gpu: int | None
    ) -> None:
        self.has_begun = False  # a step of the latest pass has been done
        self.has_patched = False  # the latest pass has changed one of the notebook's objects in place
        self.unbound: dict[str, str] = {}  # the names that are left so, and why
        self.seconds: dict[Step, float] = collections.defaultdict(float)
        self._program, self._division = program, program.division
        self._namespace, self._guard = namespace, guard
        self._gpu = gpu  # where the passes' values land
        plan = program.plan
        # A step finds the worker's value of a copied or lasting name, but the notebook keeps its own.
        sent = {name for step in plan.steps for name in step.names}
        self._temporary = [*_OWN_NAMES, *(sent - plan.results - self._division.survey.targets)]
        # A record's paths lead through the models as they were sent, before any patch.
        self._first_states: dict[int, tuple[object, Shallow]] = {}

    def replay(self, record: Record, targets: Targets, done: Container[int] = ()) -> bool:
        """Do one pass's bookkeeping, but for the steps in `done`. Say whether the pass breaks the loop."""
        self.has_begun = self.has_patched = False
        namespace = self._namespace
        namespace.update(targets)
        before = {name: namespace[name] for name in self._temporary if name in namespace}
        try:
            return self._replay(record, targets, done)
        finally:
            for name in self._temporary:
                namespace.pop(name, None)
            namespace.update(before)

    def variable_at(self, path: Path) -> Any:
        """The notebook's object at a path that a record names."""
        return self._follow(
            self._variable(str(path[0])) if ":" in str(path[0]) else self._namespace[path[0]], path[1:]
        )

    def _variable(self, name: str) -> Any:
        """A module or a class that the loop reaches, but does not name, goes by its import path."""
        return pkgutil.resolve_name(name) if ":" in name else self._namespace.get(name)

    def _replay(self, record: Record, targets: Targets, done: Container[int]) -> bool:
        leaves, places = list(record["leaves"]), dict[int, object]()
        for position in record["with_history"]:
            leaves[position] = with_lost_history(leaves[position])
        wanted: dict[object, list[int]] = {}
        for number, (path, _) in enumerate(record["places"]):
            wanted.setdefault(path[0], []).append(number)
        for name in filter(lambda root: isinstance(root, str), wanted):
            self._locate(record, wanted[name], self._variable(str(name)), places)
        exposure = ExposureCheck(self._program, record, targets, places)
        jump = None
        for position, (number, settings, content) in enumerate(record["events"]):
            if type(content) is bytes:
                operands, names, patches, roots = self._opened(content, number, places, leaves)
                self._locate(record, wanted.get(position, []), roots, places)
                with exposure.receiving(roots, has_patches=bool(patches)):
                    for patch in patches:
                        self._patch(*patch)
            else:
                operands, names = content
            self._namespace.update(names)
            for name in names if self.unbound else ():
                self.unbound.pop(name, None)
            if number != END and jump is None and number not in done:
                with _torch_settings(settings):
                    jump = self._run(self._program.steps[number], operands, exposure)
            exposure.end_event(is_last=jump == "break")
            if jump == "break":
                return True
        for name, reason in record["unbound"].items():
            self._unbind(name, reason)
        return record["has_broken"]

    def _run(self, step: Step, operands: tuple[object, ...], exposure: ExposureCheck) -> str | None:
        """Run one step of the bookkeeping. Gives the jump that it has made, such as "break", if any."""
        namespace = self._namespace
        if step.is_peek:
            with contextlib.suppress(Exception):
                value = eval(step.code, namespace)
                if keys_of([value])[0][0] == operands[0]:
                    exposure.add([value])
                    return None
            reason = f"a pass's work reads a part of `{step.name}` that an earlier pass has written"
            advice = (
                "Collect the results in a variable that the work does not read, and merge it after the loop."
            )
            raise refusal(reason, self._division.where(step.name), advice=advice)
        if step.place is not None:
            self._guard.exempt(eval(step.place, namespace), with_parts=False)
        namespace[OPERANDS], start = operands, perf_counter()
        try:
            exec(step.code, namespace)
        except Exception as error:
            if not step.is_tried:
                raise
            reason = f"writing `{step.name}` raised {type_and_text(error)}, in a `try` that holds work too"
            advice = "Mend that line, or move it out of the `try`."
            raise refusal(reason, quoted([step.line], self._division.lines), advice=advice) from error
        self.seconds[step] += perf_counter() - start
        self.has_begun |= step.place is None
        jump: str | None = namespace[JUMP]
        return jump

    def _opened(self, data: bytes, number: int, places: dict[int, object], leaves: list[object]) -> Any:
        try:
            return open_event(data, places, leaves, self._gpu)
        except Exception as error:
            where = "" if number == END else quoted([self._program.steps[number].line], self._division.lines)
            raise TransferError(
                f"A value of the pass cannot be rebuilt in the notebook: {type_and_text(error)}{where}\n"
                "Keep only the parts that you need, and `del` other names at the end of the loop's body."
            ) from error

    def _locate(self, record: Record, numbers: list[int], root: object, places: dict[int, object]) -> None:
        """Add to `places` the objects under `root` that the record refers to by these numbers."""
        for number in numbers:
            path, class_name = record["places"][number]
            with contextlib.suppress(LookupError):
                value = self._follow(root, path[1:])
                if type(value).__name__ == class_name:
                    places[number] = value
            if number not in places:
                raise Error(
                    f"A pass refers to `{label(path)}`, which is not as the worker had it. "
                    "Have the loop keep a copy of that part, or run the cell without %%gpu_map."
                )

    def _follow(self, value: object, steps: Path) -> Any:
        states = self._first_states
        return functools.reduce(
            lambda at, step: part_at(at, step, states.get(id(at), (0, None))[1]), steps, value
        )

    def _patch(self, kind: str, target: Any, state: Any) -> None:
        """Make a change to one of the notebook's objects that the worker has made to its copy."""
        if kind == "object":
            self.has_patched = True
            apply_patch(target, state)
        elif kind in ("mode", "place"):
            if _set_mode(target, state) if kind == "mode" else _move(target, self._gpu, *state):
                self._guard.accept(target)
        else:
            self._guard.exempt(target, with_parts=True)
            if kind == "model":
                self._first_states.setdefault(id(target), (target, read_shallow(target)))
                apply_patch(target, state)
            elif kind == "gradient":
                target.grad = None if state is None else state.to(target.device)
            else:
                target.load_state_dict(state, strict=False)

    def _unbind(self, name: str, reason: str) -> None:
        self._namespace.pop(name, None)
        self.unbound[name] = reason


@contextlib.contextmanager
def _torch_settings(settings: dict[str, object] | None) -> Iterator[None]:
    torch = sys.modules.get("torch")
    if not settings or torch is None:
        yield
        return
    before = {name: value for name, value in torch_settings.read(torch).items() if name in settings}
    torch_settings.write(torch, settings)
    try:
        yield
    finally:
        torch_settings.write(torch, before)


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
