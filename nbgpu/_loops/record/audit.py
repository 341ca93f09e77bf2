"""Finds out what one pass has done to its copies of the notebook's variables."""

import contextlib
import functools
import operator
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from types import BuiltinMethodType
from typing import Any

from nbgpu._environment.generator_objects import is_generator_class
from nbgpu._loops.plan import LoopPlan
from nbgpu._loops.record import first_use, verdicts
from nbgpu._loops.record.estimators import EstimatorContracts, estimators_of
from nbgpu._loops.record.generators import own_streams
from nbgpu._loops.record.networks import NetworkContracts, NetworkHooks, Networks, networks_among
from nbgpu._loops.record.overwrites import Overwrites
from nbgpu._loops.records import Refusal
from nbgpu._loops.views import Layout, Memory
from nbgpu._objects import traits
from nbgpu._objects.kinds import Kind, kind_of
from nbgpu._objects.ledger import CONTENT, ELEMENTS, Change, Ledger, Node, Path, label, reachable
from nbgpu._objects.parts import CONTAINERS
from nbgpu._objects.patches import patch_of
from nbgpu._transfer.memory.mapping_cache import PrivateMapping
from nbgpu._util import own_attributes


class Refused(BaseException):
    """Ends a pass that depends on another. Its arguments are those of a `Refusal`."""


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
        tracked = self.ledger.nodes.values() if is_tracked else ()
        nodes = [node for node in tracked if node.cls not in CONTAINERS]
        self.networks, self.estimators = networks_among(nodes), estimators_of(nodes)
        self.generators = [node for node in nodes if is_generator_class(node.cls)]
        self.with_scratch = [node for node in nodes if node.is_opaque and traits.SCRATCH.get(node.cls)]

    @functools.cached_property
    def memory(self) -> Memory:
        nodes = (
            each for each in self.ledger.nodes.values() if kind_of(each.cls) in (Kind.TENSOR, Kind.ARRAY)
        )
        return Memory(nodes, operator.attrgetter("value"))

    @functools.cached_property
    def with_bound_readers(self) -> set[int]:
        """The ids of the objects of which a built-in method is stored, other than a list's `append`."""
        methods = (each.value for each in self.ledger.nodes.values() if each.cls is BuiltinMethodType)
        return {id(each.__self__) for each in methods if each.__name__ != "append"}


class Audit:
    """Follows one pass, and judges each change that it makes to the `originals`.

    A change is harmless, or comes home as a patch, or is `refused`: that has, for each variable concerned,
    the changed part as code. What is in `unpatched` is known only in this pass, and so gets no patch.
    """

    def __init__(
        self,
        plan: LoopPlan,
        names: dict[str, Any],
        originals: list[Originals],
        unpatched: Originals,
        hooks: NetworkHooks,
    ) -> None:
        self.facets = first_use.Facets()
        self.refused: dict[str, str] = {}
        self.drawn_from: list[Path] = []
        self.reseeded: dict[Path, Any] = {}
        self.assigned: set[int] = set()  # ids of the objects that `RunningPass.mirror` has assigned to
        self.overwrites = Overwrites(plan, names, self.node_of, self._is_accounted_for, self._is_traceable)
        self._originals, self._unpatched = [*originals, unpatched], unpatched
        self._is_training: dict[str, bool] = {}  # by variable: whether only that has changed it
        networks = Networks.joined([part.networks for part in self._originals])
        estimators = {key: each for part in self._originals for key, each in part.estimators.items()}
        self._has_models = bool(networks.members or estimators)
        self._networks = NetworkContracts(
            networks, hooks, self.facets, self._changes_in, self._refuse_training
        )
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

    def base_of(self, array: Any) -> tuple[Any, Layout] | None:
        """The notebook's array of which this one is a view, if there is one."""
        return next(filter(None, (part.memory.base_of(array) for part in self._originals)), None)

    @property
    def generators(self) -> list[Node]:
        """The random generators that the notebook's variables hold."""
        return [node for part in self._originals for node in part.generators]

    @contextlib.contextmanager
    def following(self, index: int) -> Iterator[None]:
        """A block in which the pass with this index runs under the contracts."""
        generators = self.generators
        with contextlib.ExitStack() as contracts:
            if generators:
                contracts.enter_context(own_streams(generators, index, self.drawn_from, self.reseeded))
            if self._has_models:
                contracts.enter_context(self._networks.following())
                contracts.enter_context(self._estimators.following())
            with self.overwrites.following():
                yield

    def check_lists(self, error: BaseException | None = None) -> None:
        """Refuse the pass if it has used a list that it seemed only to append to."""
        for path in self.overwrites.read_unseen(error):
            reason = f"a pass changes `{label(path)}`, which the next one starts from"
            raise Refused([path[0]], reason, "", True) from None

    def patches(self) -> list[tuple[str, Any, object]]:
        """What the notebook must do to its models, to have them as the pass has left them so far."""
        if not self._has_models:
            return []
        fitted = [node.value for node, _ in self._changes_in(self._estimators.fitted.values())]
        objects = {id(each): each for each in fitted} | self._estimators.changed_objects()
        return [*self._networks.patches(), *(("model", each, patch_of(each)) for each in objects.values())]

    def refusal(self) -> Refusal | None:
        if not self.refused:
            return None
        places = " and ".join(f"`{place}`" for place in list(self.refused.values())[:2])
        name, advice = next(iter(self.refused)), ""
        if all(self._is_training.get(each) for each in self.refused):
            advice = (
                f"`{name}` is in training mode, and so learns from each batch. "
                "If it is only to predict, call its `eval()` before the loop."
            )
        return Refusal(list(self.refused), f"a pass changes {places}, which the next one starts from", advice)

    def check(self, values: Iterable[object]) -> None:
        """Judge the changes so far in what some values hold. A step is about to read the notebook's own."""
        changes = self._changes_in(reachable(values).values())
        self._judge(change for change in changes if id(change[0].value) not in self.assigned)

    def finish_contracts(self) -> None:
        """Note what the pass leaves changed, and put the modes back. Call it after the last `patches`.

        It also judges the objects of which the worker is about to put a part back, which would hide a change.
        """
        self._networks.conclude()
        for part in self._originals:
            if part.with_scratch:
                self._judge(part.ledger.changes(part.with_scratch))

    def conclude(self, suspects: Iterable[Originals]) -> None:
        """Judge all changes, once the pass has ended. `suspects` are the originals that may have any."""
        for node, aspects in self._networks.violations:
            self._refuse(node, aspects)
        for part in suspects:
            changes = part.ledger.changes()
            self._judge(changes)
            for node, aspects in changes:  # With its counters as they were, the copy can serve again.
                for aspect in aspects - {CONTENT, ELEMENTS}:
                    if verdicts.is_harmless(node, aspect):
                        _restore(node, aspect)

    def _changes_in(self, values: Iterable[object]) -> list[Change]:
        keys = list(map(id, values))
        changes: list[Change] = []
        for part in self._originals if keys else ():
            nodes = part.ledger.nodes
            changes += part.ledger.changes(nodes[key] for key in keys if key in nodes)
        return changes

    def _is_traceable(self, value: object) -> bool:
        return not any(id(value) in part.with_bound_readers for part in self._originals)

    def _is_accounted_for(self, node: Node, aspect: str) -> bool:
        """Whether a contract brings this change home, or nothing needs to."""
        is_allowed = self._networks.allows(node, aspect) or self._estimators.allows(node, aspect)
        return is_allowed or verdicts.is_harmless(node, aspect)

    def _judge(self, changes: Iterable[Change]) -> None:
        for node, all_aspects in changes:
            aspects = {aspect for aspect in all_aspects if not self._is_accounted_for(node, aspect)}
            if not aspects:
                continue
            is_known = id(node.value) not in self._unpatched.ledger.nodes
            if is_known and self.overwrites.can_take(node, aspects) and not verdicts.is_table_of_hooks(node):
                self.overwrites.take(node)
            else:
                self._refuse(node, aspects)

    def _refuse(self, node: Node, aspects: set[str]) -> None:
        name, aspect = verdicts.variable_of(node), min(aspects, key=lambda each: (each[0] == "_", each))
        self.refused.setdefault(name, verdicts.described(node, aspect))
        self._is_training[name] = self._is_training.get(name, True) and verdicts.is_training_statistic(node)

    def _refuse_training(self, optimizer: object) -> None:
        """End a pass at the first step of one of the notebook's optimizers, and not only after its epoch."""
        if (node := self.node_of(optimizer)) is not None:
            name, place = verdicts.variable_of(node), verdicts.described(node, CONTENT)
            raise Refused([name], f"`{place}` trains a model, and each pass goes on from the last", "", True)


def _restore(node: Node, attribute: str) -> None:
    """Give an attribute the value that the ledger has noted, or remove it if it had none."""
    assert node.shallow is not None
    if attribute in (own := own_attributes(node.value)) and type(own) is dict:
        if attribute in node.shallow.attributes:
            own[attribute] = node.shallow.attributes[attribute]
        else:
            del own[attribute]
