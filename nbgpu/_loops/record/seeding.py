"""Notices that a pass seeds a global random generator, so that its bookkeeping can draw from that stream."""

import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterator
from types import BuiltinMethodType, MethodType
from typing import Any

from nbgpu._environment import seeds
from nbgpu._loops.streams import states_of
from nbgpu._util.import_hooks import when_imported


class Seeding:
    """Follows one pass. torch tells its last seed, and the `seed` functions of the others are wrapped."""

    def __init__(self) -> None:
        self.has_reported = False
        self._seeded: set[str] = set()
        self._reported: dict[str, Any] = {}
        self._torch_seed = _torch_seed()

    @contextlib.contextmanager
    def following(self, names: dict[str, Any]) -> Iterator[None]:
        """A block in which seeding is noticed, also through one of these globals."""
        aliases = [name for name in ("seed",) if callable(names.get(name))]
        aliases += [name for name, value in names.items() if type(value) in (MethodType, BuiltinMethodType)]
        replaced: list[tuple[dict[str, Any], str, object, object]] = []

        def wrap(library: str, module: Any) -> None:
            original = module.seed
            wrapper = functools.partial(self._seed, library, original)
            places = [(names, name) for name in aliases if names.get(name) == original]
            for home, name in [(vars(module), "seed"), *places]:
                replaced.append((home, name, home[name], wrapper))
                home[name] = wrapper

        wrap("random", random)
        unhook = when_imported("numpy.random", functools.partial(wrap, "numpy"))
        try:
            yield
        finally:
            unhook()
            for home, name, original, wrapper in replaced:
                if home.get(name) is wrapper:
                    home[name] = original

    def news(self) -> dict[str, Any]:
        """The states of the seeded generators, less those that are as last reported."""
        states = states_of(self._generators())
        news = {name: state for name, state in states.items() if self._reported.get(name) != state}
        self._reported |= news
        self.has_reported |= bool(news)
        return news

    def has_drawn_unseeded(self) -> bool:
        """Whether the pass has drawn from a stream that nbgpu has given it, as the plain loop would not."""
        return bool(seeds.Seeder.running and seeds.Seeder.running.used() - self._generators())

    def _generators(self) -> set[str]:
        return self._seeded | ({"torch", "gpu"} if _torch_seed() != self._torch_seed else set())

    def _seed(self, library: str, original: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        self._seeded.add(library)
        return original(*args, **keywords)


def _torch_seed() -> int | None:
    torch = sys.modules.get("torch")
    return None if torch is None else int(torch.default_generator.initial_seed())
