"""Gives each pass its own stream of every random generator that the notebook's variables hold."""

import contextlib
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

from nbgpu._environment import generator_objects
from nbgpu._objects.ledger import Node, Path


@contextlib.contextmanager
def own_streams(
    generators: Sequence[Node], index: int, drawn_from: list[Path], reseeded: dict[Path, Any]
) -> Iterator[None]:
    """A block in which each generator has the stream of the pass with this index.

    Afterwards they are as before. `reseeded` then has the last states of those that the pass has seeded
    itself, which only torch's tell, and `drawn_from` the paths of the others that it has used.
    """
    states = [generator_objects.state_of(node.value) for node in generators]
    for node in generators:
        generator_objects.branch(node.value, index)
    marks = [(_last_seed(node.value), comparable_state(node.value)) for node in generators]
    try:
        yield
    finally:
        for node, state, (seed, first) in zip(generators, states, marks, strict=True):
            path = node.path
            if path and _last_seed(node.value) != seed:
                reseeded[path] = generator_objects.state_of(node.value)
            elif path and comparable_state(node.value) != first:
                drawn_from.append(path)
            generator_objects.put_state(node.value, state)


def _last_seed(generator: Any) -> int | None:
    return generator.initial_seed() if hasattr(generator, "initial_seed") else None


def comparable_state(generator: object) -> object:
    state = generator_objects.state_of(generator)
    return state.tolist() if hasattr(state, "tolist") else pickle.dumps(state)
