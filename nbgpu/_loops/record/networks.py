"""What a pass may do to a torch module of the notebook's, because it does not depend on earlier passes.

It may set the mode, load weights, zero the gradients, and move the module to another device or dtype. Each of
these overwrites a facet. Once weights are loaded or gradients zeroed before their first use, the pass may
change them as it likes. The notebook's module follows by patches.
"""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Set
from typing import Any, NamedTuple

from nbgpu._loops.record import first_use
from nbgpu._loops.record.first_use import Facets
from nbgpu._objects.ledger import CONTENT, ELEMENTS, Change, Node, Path, summarize
from nbgpu._objects.parts import is_network_class
from nbgpu._util import torch_internals
from nbgpu._util.torch_internals import BUFFERS, PARAMETERS, SUBMODULES

_MOVES = {"to", "cuda", "cpu", "half", "float", "double", "bfloat16"}
_RUNNING = {"forward", *torch_internals.MODULE_CALLS, "__getstate__"}
_WEIGHTS = {PARAMETERS, BUFFERS, "__dict__"}
_FACETS = ("weights", "mode", "place")  # the kinds that running a module uses
_WRAPPED = (
    ("nn.Module", torch_internals.MODULE_APPLY),
    ("nn.Module", "zero_grad"),
    ("optim.Optimizer", "zero_grad"),
)


class Networks(NamedTuple):
    """The torch modules among some variables. A *model* is one that is part of no other."""

    models: set[Path]
    members: dict[int, tuple[Any, dict[Path, str]]]  # by its id: a module, and its name in each of its models

    @staticmethod
    def joined(parts: Iterable["Networks"]) -> "Networks":
        whole = Networks(set(), {})
        for models, members in parts:
            whole.models.update(models)
            whole.members.update(members)
        return whole


def networks_among(nodes: Iterable[Node]) -> Networks:
    """The models among the nodes, with all their modules."""
    found = Networks(set(), {})
    for node in nodes:
        is_outermost = is_network_class(node.cls) and not (
            node.parent and any(is_network_class(each.cls) for each in node.parent.lineage())
        )
        if is_outermost and (path := node.path) is not None:
            found.models.add(path)
            for name, module in node.value.named_modules():
                found.members.setdefault(id(module), (module, {}))[1][path] = name
    return found


class NetworkHooks:
    """What lasts from pass to pass in a worker: the wrappers in torch, and how the passes use the models.

    Assigning to a class empties Python's caches for it and for its subclasses, and from 3.13 on a thousand
    assignments switch those off for good. So the wrappers stay for all passes. And once a pass has
    run a model without overwriting any, later passes are not listened to: they count as using it from their
    start, which is never wrong.
    """

    def __init__(self) -> None:
        self.only_used: set[Path] = set()  # the models that a pass has run, without overwriting any
        self.contracts: NetworkContracts | None = None  # of the pass that is running
        self._wrappers: dict[tuple[str, str], object] = {}

    def install(self, undo: contextlib.ExitStack) -> None:
        """Put in the wrappers that are not in place, until `undo` is closed."""
        if not self._wrappers:
            from torch.optim.optimizer import register_optimizer_step_pre_hook

            torch_internals.check_names()
            undo.enter_context(register_optimizer_step_pre_hook(self._before_step))
            undo.callback(self._wrappers.clear)
        for place, name in _WRAPPED:
            cls = operator.attrgetter(place)(sys.modules["torch"])
            if vars(cls)[name] is not self._wrappers.get((place, name)):
                self._wrappers[place, name] = self._wrap(cls, name, undo)

    def _wrap(self, cls: type, name: str, undo: contextlib.ExitStack) -> object:
        """Have calls of a class's method go to the contracts of the running pass."""
        original = vars(cls)[name]

        @functools.wraps(original)
        def wrapper(*args: Any, **keywords: Any) -> Any:
            if self.contracts is None:
                return original(*args, **keywords)
            follow = self.contracts.zero_grad if name == "zero_grad" else self.contracts.apply
            return follow(original, *args, **keywords)

        def unwrap() -> None:
            if vars(cls).get(name) is wrapper:
                setattr(cls, name, original)

        setattr(cls, name, wrapper)
        undo.callback(unwrap)
        return wrapper

    def _before_step(self, optimizer: Any, *_: object) -> None:
        if self.contracts is not None:
            self.contracts.before_step(optimizer)


class NetworkContracts:
    """Follows what one pass does to the modules. `changes_in` gives the changes so far among some objects.

    `on_training` gets each optimizer that is about to change weights which the pass has not loaded.
    """

    def __init__(
        self,
        networks: Networks,
        hooks: NetworkHooks,
        facets: Facets,
        changes_in: Callable[[Iterable[object]], list[Change]],
        on_training: Callable[[object], None],
    ) -> None:
        self._on_training = on_training
        self.violations: list[Change] = []  # changes that were not allowed, and that a move would hide
        self._models, self._members = networks
        self._hooks, self._facets, self._changes_in = hooks, facets, changes_in
        self._modes: dict[int, tuple[Any, list[tuple[Any, bool]]]] = {}  # with each part's first flag
        self._loaded: dict[int, tuple[Any, set[str]]] = {}  # with the keys that were missing
        self._overwritten: set[int] = set()  # the ids of the tensors that were loaded
        self._zeroed: dict[int, Any] = {}  # the parameters whose gradients were cleared in time
        self._moved: dict[int, tuple[Any, list[Any]]] = {}  # with what it held after the move
        self._displaced: set[int] = set()  # the ids of the tensors and tables that a move has changed
        self._before_moves: dict[int, object] = {}  # each module's first device and dtype
        self._moves: list[tuple[str, Any, object]] = []  # patches that are yet to be given out
        self._sent: dict[tuple[str, int], object] = {}  # the last summary, by kind and target
        self._is_moving = False

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """A block in which the modules are listened to, and moves and `zero_grad` are intercepted."""
        hooks, facets = self._hooks, self._facets
        is_listening = not self._models <= hooks.only_used
        try:
            hooks.contracts = self
            if is_listening:
                modules = [module for module, _ in self._members.values()]
                for module in first_use.listen(modules, self._attribute):
                    facets.use(self._members[id(module)][1], *_FACETS)
            else:
                facets.use(self._models, *_FACETS)
            yield
        finally:
            hooks.contracts = None
            if is_listening:
                first_use.stop_listening(self._members)
        if is_listening and self._models.isdisjoint(model for model, _ in facets.overwritten):
            hooks.only_used = {model for model in self._models if (model, "place") in facets.used}

    def allows(self, node: Node, aspect: str) -> bool:
        """Whether one of the allowed overwrites accounts for this change."""
        key, parent = id(node.value), node.parent
        if aspect == "training":
            return any(part is node.value for _, flags in self._modes.values() for part, _ in flags)
        if aspect == "grad" or (node.selector == "grad" and parent is not None):
            key = key if aspect == "grad" or parent is None else id(parent.value)
            return key in self._zeroed or key in self._displaced
        # A tensor with a name of its own can be read unseen.
        is_overwritten = key in self._overwritten and parent is not None
        return aspect in (CONTENT, ELEMENTS) and (is_overwritten or key in self._displaced)

    def patches(self) -> list[tuple[str, Any, object]]:
        """What the notebook must do to its own modules to catch up, less what it has been told."""
        patches, self._moves = self._moves, []
        for module, flags in self._modes.values():
            now = [part.training for part, _ in flags]
            patches += self._if_new("mode", module, now, now)
        for module, missing in self._loaded.values():
            state = {key: value for key, value in module.state_dict().items() if key not in missing}
            patches += self._if_new("weights", module, state, summarize(_tensors(state.values())))
        owners = list(self._zeroed.values())
        for owner, summary in zip(owners, _gradient_summaries(owners), strict=True):
            gradient = None if owner.grad is None else owner.grad.detach()
            patches += self._if_new("gradient", owner, gradient, summary)
        return patches

    def conclude(self) -> None:
        """Note what the pass leaves changed. Flags go back, so that the next pass can have the same copy."""
        for module, flags in reversed(self._modes.values()):
            if any(part.training != flag for part, flag in flags):
                self._facets.changed.update(self._named(module, "mode"))
            for part, flag in flags:
                vars(part)["training"] = flag
        with_gradients = [each for each in self._zeroed.values() if each.grad is not None]
        self._facets.changed.update((model, "gradients") for model in self._models_with(with_gradients))
        for module, _ in self._moved.values():
            self._check_since_move(module)
            if _device_and_dtype(module) != self._before_moves[id(module)]:
                self._facets.changed.update(self._named(module, f"place {_device_and_dtype(module)}"))

    def _if_new(
        self, kind: str, target: object, state: object, summary: object
    ) -> list[tuple[str, Any, object]]:
        """A list of one patch, or of none if the last for this kind and target had the same `summary`."""
        was, self._sent[kind, id(target)] = self._sent.get((kind, id(target)), self), summary
        return [] if was == summary else [(kind, target, state)]

    def _named(self, module: object, kind: str) -> list[tuple[Path, str]]:
        """The facet of this kind for a module, in each of the outermost modules that it is part of."""
        return [(path, f"{kind} {name}") for path, name in self._members[id(module)][1].items()]

    def _attribute(self, module: Any, name: str) -> object:
        """Give a module's attribute, and note the use or the overwrite that it stands for."""
        own, models = object.__getattribute__(module, "__dict__"), self._members[id(module)][1]
        if name in own[SUBMODULES] and not hasattr(type(module), name):
            return own[SUBMODULES][name]
        if name in _RUNNING:
            self._facets.use(models, *_FACETS)
            first_use.stop_listening(self._members_only_of(models.keys()))
        elif name in _WEIGHTS or name == "training":
            self._facets.use(models, "mode" if name == "training" else "weights")
        value = object.__getattribute__(module, name)
        if name in ("train", "eval"):
            with first_use.paused():
                flags = [(part, part.training) for part in module.modules()]
            return first_use.followed_by(value, lambda *_: self._mode_set(module, flags))
        if name == "load_state_dict":
            return first_use.followed_by(value, lambda result, *_: self._weights_loaded(module, result))
        return first_use.followed_by(value, lambda *_: None) if name in _MOVES else value

    def _members_only_of(self, models: Set[Path]) -> Iterable[int]:
        """The ids of the modules that are part of no other models than these."""
        if models >= self._models:
            return self._members
        return [key for key, (_, others) in self._members.items() if others.keys() <= models]

    def _mode_set(self, module: Any, flags: list[tuple[Any, bool]]) -> None:
        if self._facets.overwrite(self._named(module, "mode"), changes=False):
            self._modes.setdefault(id(module), (module, flags))

    def _weights_loaded(self, module: Any, result: object) -> None:
        missing = set(getattr(result, "missing_keys", ()))
        if self._facets.overwrite(self._named(module, f"weights {sorted(missing)}")):
            self._loaded[id(module)] = module, missing & self._loaded.get(id(module), (None, missing))[1]
            state = module.state_dict(keep_vars=True)
            self._overwritten.update(id(value) for key, value in state.items() if key not in missing)

    def zero_grad(self, method: Callable[..., Any], owner: Any, *args: Any, **keywords: Any) -> Any:
        """Wraps `zero_grad` of a module or an optimizer, and notes which gradients it clears in time."""
        with first_use.paused():
            if is_network_class(type(owner)):
                parameters = list(owner.parameters()) if id(owner) in self._members else []
            else:
                parameters = [each for group in owner.param_groups for each in group["params"]]
            known = [each for each in parameters if id(each) in self._parameters]
            new = [each for each in known if id(each) not in self._zeroed]
            if new:
                gradients = [each.grad for each in new if each.grad is not None]
                changes = self._changes_in([*new, *gradients])
                # A gradient that the pass has already added to came from the earlier passes too.
                if any("grad" in aspects or node.selector == "grad" for node, aspects in changes):
                    self._facets.use(self._models_with(new), "gradients")
                else:
                    self._zeroed.update({id(each): each for each in new})
            return method(owner, *args, **keywords)

    def before_step(self, optimizer: Any) -> None:
        first = next((each for group in optimizer.param_groups for each in group["params"]), None)
        if id(first) in self._parameters and not self._loaded:
            self._on_training(optimizer)

    @functools.cached_property
    def _parameters(self) -> dict[int, Iterable[Path]]:
        """By each parameter's id, the models that have it."""
        tables = ((getattr(module, PARAMETERS), models) for module, models in self._members.values())
        return {id(each): models for table, models in tables for each in table.values()}

    def _models_with(self, parameters: list[Any]) -> set[Path]:
        return {model for each in parameters for model in self._parameters[id(each)]}

    def apply(
        self, method: Callable[..., Any], module: Any, convert: Any, *args: Any, **keywords: Any
    ) -> Any:
        """Wraps the method behind every move. That recurses, and only the outermost call counts."""
        if self._is_moving or id(module) not in self._members:
            return method(module, convert, *args, **keywords)
        self._is_moving = True
        try:
            with first_use.paused():
                return self._move(module, convert, lambda: method(module, convert, *args, **keywords))
        finally:
            self._is_moving = False

    def _move(self, module: Any, convert: Any, move: Callable[[], Any]) -> Any:
        """Call `move`, and note its effect. It has none if `convert` gives back every kind of tensor."""
        samples = {(each.dtype, each.device): each for each in _state(module)}.values()
        is_real = any(
            convert(empty) is not empty for each in samples for empty in [each.detach().new_empty(0)]
        )
        before = _device_and_dtype(module)
        if is_real:
            self._before_moves.setdefault(id(module), before)
            self._check_since_move(module)
            tables = [getattr(part, name) for part in module.modules() for name in (BUFFERS, PARAMETERS)]
            self._displaced.update(map(id, [*_state(module), *tables]))
        loaded = [id(each) in self._overwritten for each in _state(module)]
        result = move()
        self._facets.overwrite(self._named(module, f"place {_device_and_dtype(module)}"), changes=False)
        if is_real:
            self._overwritten.update(
                id(each) for each, is_loaded in zip(_state(module), loaded, strict=True) if is_loaded
            )
            self._moved[id(module)] = module, summarize(_state(module))
            device, dtype = _device_and_dtype(module)
            self._moves.append(("place", module, (device, dtype if dtype != before[1] else None)))
            if dtype != before[1]:  # Even the way back does not restore the digits.
                self._facets.changed.update(self._named(module, f"place {_device_and_dtype(module)}"))
        return result

    def _check_since_move(self, module: Any) -> None:
        """A move changes every tensor, so look for other changes before it, and since the last."""
        tensors = _state(module)
        changes = self._changes_in(tensors)
        if id(module) not in self._moved:
            self.violations += [each for each in changes if not all(self.allows(each[0], a) for a in each[1])]
            return
        pairs = zip(tensors, summarize(tensors), self._moved[id(module)][1], strict=False)
        if any(now != was and id(tensor) not in self._overwritten for tensor, now, was in pairs):
            self.violations += [(node, {CONTENT}) for node, _ in changes[:1]]
        for node, aspects in changes:
            if "grad" in aspects and node.value.grad is not None and id(node.value) not in self._zeroed:
                self.violations.append((node, {"grad"}))


def _state(module: Any) -> list[Any]:
    """A module's parameters and buffers."""
    return [*module.parameters(), *module.buffers()]


def _tensors(values: Iterable[object]) -> list[Any]:
    return [each for each in values if isinstance(each, sys.modules["torch"].Tensor)]


def _gradient_summaries(parameters: list[Any]) -> list[object]:
    summaries = iter(summarize([each.grad for each in parameters if each.grad is not None]))
    return [None if each.grad is None else next(summaries) for each in parameters]


def _device_and_dtype(module: Any) -> tuple[str, str]:
    """The kind of device, and the name of the dtype, of its first floating-point tensor."""
    first = next((each for each in _state(module) if each.is_floating_point()), None)
    return ("", "") if first is None else (first.device.type, str(first.dtype).removeprefix("torch."))
