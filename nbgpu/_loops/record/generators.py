"""Gives each pass its own stream of every random generator that the notebook's variables hold."""

import contextlib
import pickle
from collections.abc import Iterator, Sequence

from nbgpu._environment import generator_objects
from nbgpu._objects.ledger import Node, Path


@contextlib.contextmanager
def own_streams(generators: Sequence[Node], index: int, drawn_from: list[Path]) -> Iterator[None]:
    """A block in which each generator has the stream of the pass with this index.

    Afterwards they are as before, and `drawn_from` has the paths of those that were used.
    """
    states = [generator_objects.state_of(node.value) for node in generators]
    for node in generators:
        generator_objects.branch(node.value, index)
    seeded = [_comparable_state(node.value) for node in generators]
    try:
        yield
    finally:
        for node, state, mark in zip(generators, states, seeded, strict=True):
            if _comparable_state(node.value) != mark and (path := node.path):
                drawn_from.append(path)
            generator_objects.put_state(node.value, state)


def _comparable_state(generator: object) -> object:
    state = generator_objects.state_of(generator)
    return state.tolist() if hasattr(state, "tolist") else pickle.dumps(state)
