"""Reads a pass's batches in its worker, and refuses the pass where they may not be the plain loop's.

The audit at the end of the pass finds what the reading has changed, as for any other work.
"""

from collections.abc import Sequence

from nbgpu._environment import seeds
from nbgpu._loops.placeholders import READERS, with_batches
from nbgpu._loops.record.audit import Audit, Refused
from nbgpu._loops.record.generators import comparable_state
from nbgpu._objects.loaders import BatchReader


def read_batches(item: object, readers: Sequence[BatchReader], audit: Audit) -> object:
    """The item with a batch for each placeholder. After a refusal, the notebook reads them itself."""
    before = _random_states(audit)
    try:
        item = with_batches(item, lambda each: readers[each.loader](each.indices))
    except Exception:
        raise Refused([READERS], "reading a batch raises") from None
    after = _random_states(audit)
    if any(after[name] != state for name, state in before.items()):
        raise Refused([READERS], "reading a batch draws random numbers")
    return item


def _random_states(audit: Audit) -> dict[object, object]:
    """Those of the global generators, and of the generators that the notebook's variables hold."""
    assert seeds.Seeder.running is not None
    states: dict[object, object] = {name: each.key for name, each in seeds.Seeder.running.states().items()}
    return states | {id(node.value): comparable_state(node.value) for node in audit.generators}
