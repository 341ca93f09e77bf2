"""Finds out what one pass has done to its copies of the notebook's variables."""

import contextlib
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

from nbgpu._environment.generator_objects import is_generator_class
from nbgpu._loops.record import first_use, verdicts
from nbgpu._loops.record.estimators import EstimatorContracts, estimators_of
from nbgpu._loops.record.generators import own_streams
from nbgpu._loops.record.networks import NetworkContracts, members_of
from nbgpu._loops.record.verdicts import Verdict
from nbgpu._objects.ledger import CONTENT, ELEMENTS, Change, Ledger, Node, Path, reachable
from nbgpu._objects.patches import patch_of
from nbgpu._transfer.memory.mapping_cache import PrivateMapping
from nbgpu._util import own_attributes


class Originals:
    """A ledger of some variables as they were opened, and the models and random generators among them.

    Changes to them count only if `is_tracked`. `skip` has the ids of objects to leave out, and `mappings` the
    private mappings of their memory.
    """

    def __init__(
        self,
        variables: Mapping[str, object],
        skip: Container[int] = (),
        mappings: Sequence[PrivateMapping] = (),
        *,
        is_tracked: bool = True,
    ) -> None:
        unwritten = [mapping for mapping in mappings if mapping.is_written() is False]
        self.ledger = Ledger(skip, lambda address: next((x for x in unwritten if x.covers(address)), None))
        self.ledger.add(variables.items(), is_tracked=is_tracked)
        nodes = list(self.ledger.nodes.values()) if is_tracked else []
        self.networks, self.estimators = members_of(nodes), estimators_of(nodes)
        self.generators = [node for node in nodes if is_generator_class(type(node.value))]


class Audit:
    """Follows one pass, and judges each change that it makes to the `originals`.

    `refused` has, for each variable that the pass must not have changed, the changed part as code. `doubts`
    are the changes that deserve only a warning.
    """

    def __init__(self, originals: list[Originals]) -> None:
        self.facets = first_use.Facets()
        self.refused: dict[str, str] = {}
        self.doubts: dict[str, None] = {}
        self.drawn_from: list[Path] = []
        self.assigned: set[int] = set()  # ids of the objects that `RunningPass.mirror` has assigned to
        self._originals = originals
        networks = {key: each for part in originals for key, each in part.networks.items()}
        estimators = {key: each for part in originals for key, each in part.estimators.items()}
        self._networks = NetworkContracts(networks, self.facets, self._changes_in)
        self._estimators = EstimatorContracts(estimators, self.facets)

    def __contains__(self, key: object) -> bool:
        """Whether an id is that of one of the notebook's objects."""
        return any(key in part.ledger.nodes for part in self._originals)

    def node_of(self, value: object) -> Node | None:
        """The ledger's node for one of the notebook's objects. None for an object that the pass has made."""
        for part in self._originals:
            if node := part.ledger.nodes.get(id(value)):
                return node
        return None

    @contextlib.contextmanager
    def following(self, index: int) -> Iterator[None]:
        """A block in which the pass with this index runs under the contracts."""
        generators = [node for part in self._originals for node in part.generators]
        streams = own_streams(generators, index, self.drawn_from)
        with streams, self._networks.following(), self._estimators.following():
            yield

    def patches(self) -> list[tuple[str, Any, object]]:
        """What the notebook must do to its models, to have them as the pass has left them so far."""
        fitted = [node.value for node, _ in self._changes_in(self._estimators.fitted.values())]
        objects = {id(each): each for each in fitted} | self._estimators.changed_objects()
        return [*self._networks.patches(), *(("model", each, patch_of(each)) for each in objects.values())]

    def check(self, values: Iterable[object]) -> None:
        """Judge the changes so far in what some values hold. A step is about to read the notebook's own."""
        changes = self._changes_in(reachable(values).values())
        self._judge(change for change in changes if id(change[0].value) not in self.assigned)

    def finish_contracts(self) -> None:
        """Note what the pass leaves changed, and put the modes back. Call it after the last `patches`."""
        self._networks.conclude()

    def conclude(self, suspects: Iterable[Originals]) -> None:
        """Judge all changes, once the pass has ended. `suspects` are the originals that may have any."""
        self._judge(self._networks.violations, by_contract=False)
        for part in suspects:
            changes = part.ledger.changes()
            self._judge(changes)
            for node, aspects in changes:  # With its counters as they were, the copy can serve again.
                for aspect in aspects - {CONTENT, ELEMENTS}:
                    if verdicts.judge(node, aspect) is Verdict.FINE:
                        _restore(node, aspect)

    def _changes_in(self, values: Iterable[object]) -> list[Change]:
        keys = list(map(id, values))
        changes: list[Change] = []
        for part in self._originals if keys else ():
            nodes = part.ledger.nodes
            changes += part.ledger.changes(nodes[key] for key in keys if key in nodes)
        return changes

    def _judge(self, changes: Iterable[Change], *, by_contract: bool = True) -> None:
        for node, aspects in changes:
            for aspect in sorted(aspects, key=lambda aspect: (aspect[0] == "_", aspect)):
                if by_contract and (
                    self._networks.allows(node, aspect) or self._estimators.allows(node, aspect)
                ):
                    continue
                verdict = verdicts.judge(node, aspect)
                if verdict is Verdict.REFUSED:
                    self.refused.setdefault(
                        list(node.lineage())[-1].selector, verdicts.described(node, aspect)
                    )
                elif verdict is Verdict.DOUBT:
                    self.doubts.setdefault(verdicts.described(node, aspect))


def _restore(node: Node, attribute: str) -> None:
    """Give an attribute the value that the ledger has noted, or remove it if it had none."""
    assert node.shallow is not None
    if attribute in (own := own_attributes(node.value)) and type(own) is dict:
        if attribute in node.shallow.attributes:
            own[attribute] = node.shallow.attributes[attribute]
        else:
            del own[attribute]
