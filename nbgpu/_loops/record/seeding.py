"""Notices that a pass seeds a global random generator, so that its bookkeeping can draw from that stream."""

import random
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

from nbgpu._environment import seeds
from nbgpu._loops.streams import states_of

_seeded: set[str] = set()  # the generators that the running pass has seeded


class _Noting:
    """Takes the place of a library's `seed` while a pass runs."""

    def __init__(self, library: str, original: Callable[..., Any]) -> None:
        self.library, self.original = library, original

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        _seeded.add(self.library)
        return self.original(*args, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return next, (iter([self.original]),)


class Seeding:
    """Follows one pass or step. torch tells its last seed, and the others' `seed` functions are wrapped."""

    def __init__(self) -> None:
        self.has_reported = False
        self._reported: dict[str, Any] = {}
        self._replaced: list[tuple[dict[str, Any], str, _Noting]] = []
        self._torch_seed = _torch_seed()

    def begin(self, names: dict[str, Any]) -> None:
        """Notice seeding from now on, also through one of these globals."""
        _seeded.clear()
        numpy = sys.modules.get("numpy")
        for library, module in [("random", random), *([("numpy", numpy.random)] if numpy else [])]:
            wrapper = _Noting(library, module.seed)
            kinds = type(wrapper.original), MethodType
            aliases = [name for name, value in names.items() if type(value) in kinds]
            places = [(names, name) for name in aliases if names[name] == wrapper.original]
            for home, name in [(vars(module), "seed"), *places]:
                self._replaced.append((home, name, wrapper))
                home[name] = wrapper

    def end(self) -> None:
        for home, name, wrapper in self._replaced:
            if home.get(name) is wrapper:
                home[name] = wrapper.original

    def news(self) -> dict[str, Any]:
        """The states of the seeded generators, less those that are as last reported."""
        states = states_of(self.generators())
        news = {name: state for name, state in states.items() if self._reported.get(name) != state}
        self._reported |= news
        self.has_reported |= bool(news)
        return news

    def has_drawn_unseeded(self) -> bool:
        """Whether the pass has drawn from a stream that nbgpu has given it, as the plain loop would not."""
        return bool(seeds.Seeder.running and seeds.Seeder.running.used() - self.generators())

    def generators(self) -> set[str]:
        """Those that have been seeded."""
        return _seeded | ({"torch", "gpu"} if _torch_seed() != self._torch_seed else set())


def _torch_seed() -> int | None:
    torch = sys.modules.get("torch")
    return None if torch is None else int(torch.default_generator.initial_seed())
