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
from nbgpu._objects.parts import patch_of
from nbgpu._transfer.memory.mapping_cache import Loan
from nbgpu._util import own_attributes


class Originals:
    """Some variables as they were opened. Changes to them count only if `is_tracked`."""

    def __init__(
        self,
        variables: Mapping[str, object],
        skip: Container[int] = (),
        loans: Sequence[Loan] = (),
        *,
        is_tracked: bool = True,
    ) -> None:
        legible = [loan for loan in loans if loan.is_written() is False]
        self.ledger = Ledger(skip, lambda address: next((x for x in legible if x.covers(address)), None))
        self.ledger.add(variables.items(), is_tracked=is_tracked)
        nodes = list(self.ledger.nodes.values()) if is_tracked else []
        self.networks, self.estimators = members_of(nodes), estimators_of(nodes)
        self.generators = [node for node in nodes if is_generator_class(type(node.value))]


class Audit:
    """Follows one pass. `refused` gathers the places that it must not have changed, by their variables."""

    def __init__(self, originals: list[Originals]) -> None:
        self.facets = first_use.Facets()
        self.refused: dict[str, str] = {}
        self.doubts: dict[str, None] = {}
        self.drawn_from: list[Path] = []
        self.assigned: set[int] = set()  # the objects with a place that is assigned on both sides
        self._originals = originals
        networks = {key: each for part in originals for key, each in part.networks.items()}
        estimators = {key: each for part in originals for key, each in part.estimators.items()}
        self._networks = NetworkContracts(networks, self.facets, self._changes_in)
        self._estimators = EstimatorContracts(estimators, self.facets)

    def __contains__(self, key: object) -> bool:
        """Whether an id is that of one of the notebook's objects."""
        return any(key in part.ledger.nodes for part in self._originals)

    def node_of(self, value: object) -> Node | None:
        for part in self._originals:
            if node := part.ledger.nodes.get(id(value)):
                return node
        return None

    @contextlib.contextmanager
    def following(self, index: int) -> Iterator[None]:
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
        """Look at what some values hold, before bookkeeping reads the notebook's own in their place."""
        changes = self._changes_in(reachable(values).values())
        self._judge(change for change in changes if id(change[0].value) not in self.assigned)

    def settle(self) -> None:
        """Undo what needs no new copy. Call it after the last `patches`."""
        self._networks.conclude()

    def conclude(self, suspects: Iterable[Originals]) -> None:
        self._judge(self._networks.offences, by_contract=False)
        for part in suspects:
            changes = part.ledger.changes()
            self._judge(changes)
            for node, aspects in changes:  # With its counters as they were, the copy can serve again.
                for aspect in aspects - {CONTENT, ELEMENTS}:
                    if verdicts.judge(node, aspect) is Verdict.FINE:
                        _restore(node, aspect)

    def _changes_in(self, values: Iterable[object]) -> list[Change]:
        keys = list(map(id, values))
        return [
            change
            for part in (self._originals if keys else ())
            for nodes in [part.ledger.nodes]
            for change in part.ledger.changes(nodes[key] for key in keys if key in nodes)
        ]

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
    assert node.shallow is not None
    if attribute in (own := own_attributes(node.value)) and type(own) is dict:
        if attribute in node.shallow.attributes:
            own[attribute] = node.shallow.attributes[attribute]
        else:
            del own[attribute]
