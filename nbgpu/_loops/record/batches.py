"""Reads a pass's batches in its worker, and refuses the pass where they may not be the plain loop's.

The audit at the end of the pass finds what the reading has changed, as for any other work.
"""

from collections.abc import Iterable, Sequence

from nbgpu._environment import library_generators, seeds
from nbgpu._loops.placeholders import READERS, with_batches
from nbgpu._loops.plan import LoopPlan
from nbgpu._loops.record.audit import Audit, Refused
from nbgpu._loops.record.generators import comparable_state
from nbgpu._objects.loaders import BatchReader

_of_libraries: tuple[LoopPlan | None, list[object]] = None, []  # their generators, as a round has found them


def read_batches(item: object, readers: Sequence[BatchReader], audit: Audit, plan: LoopPlan) -> object:
    """The item with a batch for each placeholder. After a refusal, the notebook reads them itself."""
    global _of_libraries
    is_first = _of_libraries[0] is not plan
    if is_first:
        _of_libraries = plan, _generators_beside(audit)
    generators = [*_of_libraries[1], *(node.value for node in audit.generators)]
    before = _random_states(generators)
    try:
        item = with_batches(item, lambda each: readers[each.loader](each.indices))
    except Exception:
        raise Refused([READERS], "reading a batch raises") from None
    after = _random_states(generators)
    has_made_one = is_first and any(id(each) not in before for each in _generators_beside(audit))
    if has_made_one or any(after[name] != state for name, state in before.items()):
        raise Refused([READERS], "reading a batch draws random numbers")
    return item


def _generators_beside(audit: Audit) -> list[object]:
    """All but those of the notebook's variables, whose copy could not serve again if one were held."""
    return [each for each in library_generators.find() if id(each) not in audit]


def _random_states(generators: Iterable[object]) -> dict[object, object]:
    """Those of the global generators, and by their ids those of these."""
    assert seeds.Seeder.running is not None
    states: dict[object, object] = {name: each.key for name, each in seeds.Seeder.running.states().items()}
    return states | {id(each): comparable_state(each) for each in generators}
