"""One draw per call from each of the notebook's generators, and the items' streams that derive from it."""

import contextlib
import hashlib
import os
import pickle
import random
import sys
from collections.abc import Callable, Container, Iterator
from types import ModuleType
from typing import Any, NamedTuple

from nbgpu import _devices as devices
from nbgpu._devices import host
from nbgpu._util.import_hooks import when_imported

Seed = dict[str, int]
"""A number of 62 bits for each of "random", "numpy" and "torch"."""

_LIBRARIES = ("random", "numpy", "torch")
_SEEDED = (*_LIBRARIES, "opaque")
_seed_python = random.seed  # A notebook may have replaced that, by a mistaken `random.seed = 42`.
_BITS = 62
_STRIDE = 0x9E3779B97F4A7C15  # odd, and large in its lowest 32 bits too


def draw() -> Seed:
    """Draw from each generator. A library that is not imported was not seeded, and gets a random seed."""
    numpy_random, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
    return {
        "random": random.getrandbits(_BITS),
        "numpy": int(numpy_random.randint(1 << _BITS, dtype="int64")) if numpy_random else _random_bits(),
        "torch": int(torch.randint(1 << _BITS, (), device="cpu")) if torch else _random_bits(),
    }


def peek() -> Seed:
    """What `draw` would give. The generators stay as they are, for an input that is yet to use them."""
    numpy_random, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
    with contextlib.ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        if numpy_random:
            restore.callback(numpy_random.set_state, numpy_random.get_state(legacy=False))
        if torch:
            restore.callback(torch.set_rng_state, torch.get_rng_state())
        return draw()


def choose_seed(option: int | str | None) -> Seed | None:
    """The seed for a value of the `seed` option. None stands for "off"."""
    if option is None:
        return draw()
    if not isinstance(option, int):
        return None
    digests = {name: hashlib.sha256(f"{name} {option}".encode()).digest() for name in _LIBRARIES}
    return {name: int.from_bytes(digest[:8], "big") >> (64 - _BITS) for name, digest in digests.items()}


def after(seed: Seed, items: int) -> Seed:
    """The seed of a call that goes on after that many items, and so must not repeat their streams."""
    return {name: (number + items * _STRIDE) % (1 << _BITS) for name, number in seed.items()}


def from_system() -> Seed:
    return {name: _random_bits() for name in _LIBRARIES}


def hash_seed() -> str:
    """A PYTHONHASHSEED for all of a pool's workers, so that each goes through a set in the same order."""
    given = os.environ.get("PYTHONHASHSEED", "")
    return given if given.isdecimal() and int(given) < 1 << 32 else str(_random_bits() & 0xFFFFFFFF)


def _random_bits() -> int:
    return int.from_bytes(os.urandom(8), "big") >> (64 - _BITS)


class OpaqueGenerators:
    """The global generators of libraries such as CuPy and OpenCV, whose state cannot be read.

    Their streams derive from NumPy's number, since a draw in the notebook would start CUDA. A library's file
    adds to `seeders` a function that seeds from `stream`, and calls `note_use` at each draw.
    """

    def __init__(self) -> None:
        self.stream = 0, 0
        self.seeders: list[Callable[[], None]] = []
        self._last_use: object = None

    @property
    def is_used(self) -> bool:
        """Whether any code has drawn from them, or seeded them, since `seed`."""
        return self._last_use is not None

    @property
    def position(self) -> object:
        """A value that is equal only for equal states."""
        return self.stream, self._last_use

    def seed(self, number: int, index: int) -> None:
        self.stream, self._last_use = (number, index), None
        for seed in self.seeders:
            seed()

    def note_use(self) -> None:
        self._last_use = object()


opaque_generators = OpaqueGenerators()


class _State(NamedTuple):
    key: object  # equal for equal states
    put: Callable[[Any], object]
    value: object


States = dict[tuple[str, str], _State]


class Seeder:
    """In a worker: seeds each library now, or as soon as it is imported.

    NumPy and torch's CPU generator are the same algorithm, and keep only 32 bits of a seed. So indices are
    counted rather than hashed, which cannot collide, and NumPy takes the even numbers and torch the odd.
    """

    running: "Seeder | None" = None  # that of this worker

    def __init__(self) -> None:
        Seeder.running = self
        self._seed, self._index = from_system(), 0
        self._numpy_random: Any = None
        self._torch: Any = None
        opaque_generators.seed(self._seed["numpy"], self._index)
        when_imported("numpy.random", self._adopt_numpy)
        when_imported("torch", self._adopt_torch)

    def seed(self, seed: Seed, index: int) -> None:
        self._seed = seed
        self._seed_some(_SEEDED, index)

    @contextlib.contextmanager
    def apart(self, stream: int | None) -> Iterator[set[str]]:
        """Run a block on random streams that no item has, so that its draws are the same in every item.

        `stream` numbers them; None leaves the item's own. A library that the item has already drawn from, or
        seeded, goes on as it is. Yields the names of the others.
        """
        if stream is None:
            yield set()
            return
        index, unused = self._index, self._unused()
        self._seed_some(unused, ~stream)
        try:
            yield unused
        finally:
            self._seed_some(unused, index)

    def states(self) -> States:
        """The state of each generator, by its library and device."""
        state: Any = random.getstate()
        states = {("random", ""): _State(state, random.setstate, state)}
        # An opaque state cannot be put back. It equals an earlier one only when unused, and so set `apart`.
        states["opaque", ""] = _State(opaque_generators.position, lambda _: None, None)
        if numpy := self._numpy_random:
            state = numpy.get_state(legacy=False)
            states["numpy", ""] = _State(pickle.dumps(state), numpy.set_state, state)
        for each in [self._torch.default_generator, *devices.generators()] if self._torch else []:
            state = each.get_state()
            content = bytes(host.at(state.data_ptr(), len(state)))
            states["torch", str(each.device)] = _State(content, each.set_state, state)
        return states

    def used(self) -> set[str]:
        """The libraries whose generators the item has drawn from, or seeded."""
        return set(_SEEDED) - self._unused()

    def _unused(self) -> set[str]:
        """The libraries whose generators are still as this item's seeding has left them."""
        now = self.states()
        self._seed_some({"random", "numpy"}, self._index)
        if self._torch:  # Before CUDA has started, a seed for it would replace one that the item has given.
            self._seed_torch(with_gpu=bool(devices.started()))
        used = _differing(now, self.states())
        _set_states(used)
        return set(_LIBRARIES if opaque_generators.is_used else _SEEDED) - {library for library, _ in used}

    def _seed_some(self, libraries: Container[str], index: int) -> None:
        self._index = index
        if "random" in libraries:
            _seed_python(self._seed["random"] << 64 | index % (1 << 64))
        if self._numpy_random and "numpy" in libraries:
            self._seed_numpy()
        if self._torch and "torch" in libraries:
            self._seed_torch()
        if "opaque" in libraries:
            opaque_generators.seed(self._seed["numpy"], index)

    def _adopt_numpy(self, module: ModuleType) -> None:
        self._numpy_random, self._seed_numpy_with = module, module.seed
        self._seed_numpy()

    def _adopt_torch(self, module: ModuleType) -> None:
        self._torch = module
        self._seed_torch()

    def _seed_numpy(self) -> None:
        self._seed_numpy_with(2 * (self._seed["numpy"] + self._index) & 0xFFFFFFFF)

    def _seed_torch(self, *, with_gpu: bool = True) -> None:
        # `torch.manual_seed` takes a third of a millisecond, most of it to note a traceback for CUDA.
        number = (self._seed["torch"] + self._index) % (1 << 64)
        self._torch.default_generator.manual_seed(2 * number + 1 & 0xFFFFFFFF)
        if with_gpu:
            devices.seed(number)


class Draws:
    """Records what some code does to the global generators, from now until `end`, so as to repeat that."""

    def __init__(self, seeder: Seeder) -> None:
        self._seeder, self._before = seeder, seeder.states()
        self._after: States = {}

    def end(self) -> None:
        self._after = _differing(self._seeder.states(), self._before)

    def repeat(self, apart: Container[str]) -> bool:
        """Do the same again, if the generators that it used are as it found them. Say whether they are.

        One that the code itself has started counts as alike if its library is among those set `apart`.
        """
        now = self._seeder.states() if self._after else {}
        found = {name: state for name, state in self._before.items() if name in self._after}
        started = self._after.keys() - found.keys()
        if _differing(found, now) or not all(library in apart for library, _ in started):
            return False
        _set_states({name: self._after[name] for name in found})
        return True


def _differing(states: States, others: States) -> States:
    return {
        name: state for name, state in states.items() if name not in others or others[name].key != state.key
    }


def _set_states(states: States) -> None:
    for state in states.values():
        state.put(state.value)
