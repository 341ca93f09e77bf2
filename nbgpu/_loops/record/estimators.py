"""What a pass may do to a scikit-learn estimator of the notebook's: set its parameters, and fit it anew."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from nbgpu._libraries.sklearn import is_estimator, parameter_names
from nbgpu._loops.record import first_use
from nbgpu._loops.record.first_use import Facets
from nbgpu._objects import traits
from nbgpu._objects.kinds import Kind, kind_of
from nbgpu._objects.ledger import Node, Path, reachable
from nbgpu._objects.leniency import is_from_a_library

_FITS = ("fit", "fit_transform", "fit_predict")
_NEED_NO_FIT = (*_FITS, "set_params", "get_params", "__class__", "__sklearn_tags__", "__sklearn_clone__")

Estimators = dict[int, tuple[Any, Path]]


def estimators_of(nodes: Iterable[Node]) -> Estimators:
    """The estimators of libraries among the nodes. The user's own `fit` has not promised to start anew."""
    return {
        id(node.value): (node.value, path)
        for node in nodes
        if is_estimator(node.value) and is_from_a_library(type(node.value)) and (path := node.path)
    }


class EstimatorContracts:
    """Follows one pass's calls of `set_params` and `fit`. They are allowed if they come before any use."""

    def __init__(self, estimators: Estimators, facets: Facets) -> None:
        self.fitted: dict[int, Any] = {}  # the objects that a `fit` may change
        self._estimators, self._facets = estimators, facets
        self._parameters: dict[int, set[str]] = {}  # that the pass has set in time

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """A block in which the estimators are listened to. One that cannot be counts as used."""
        for estimator, path in self._estimators.values():
            if first_use.listen([estimator], self._attribute):
                self._facets.use([path], "fit", "parameter")
        try:
            yield
        finally:
            first_use.stop_listening(self._estimators)

    def allows(self, node: Node, aspect: str) -> bool:
        """Whether an allowed `set_params` or `fit` accounts for this change."""
        key = id(node.value)
        if key in self._estimators and aspect in parameter_names(node.value):
            # A pipeline's `fit` puts a new list of the same steps in place of the old one.
            is_rebuilt = key in self.fitted and isinstance(vars(node.value).get(aspect), list)
            return is_rebuilt or aspect in self._parameters.get(key, ())
        return key in self.fitted

    def changed_objects(self) -> dict[int, Any]:
        """By id, the estimators that were set or fitted. Each needs a patch even if it is as it was sent."""
        given = {key: self._estimators[key][0] for key in self._parameters}
        return given | {key: each for key, each in self.fitted.items() if key in self._estimators}

    def _attribute(self, estimator: Any, name: str) -> object:
        """Give an estimator's attribute, and note the use or the overwrite that it stands for."""
        path = self._estimators[id(estimator)][1]
        is_method = inspect.isroutine(inspect.getattr_static(type(estimator), name, None))
        if name == "get_params" or (not is_method and name in parameter_names(estimator)):
            self._facets.use([path], "parameter")
        elif not (is_method or name in _NEED_NO_FIT):
            self._facets.use([path], "fit", "parameter")
        value = object.__getattribute__(estimator, name)
        if is_method and name not in _NEED_NO_FIT:  # A pipeline only looks whether its steps have some.
            if not callable(value):
                self._use(estimator)
                return value
            return first_use.followed_by(value, lambda *_: self._use(estimator))
        if name == "set_params":
            return first_use.followed_by(value, lambda _, __, given: self._set(estimator, given))
        if name not in _FITS:
            return value
        with first_use.paused():
            before = reachable([estimator])
        return first_use.followed_by(value, lambda _, *given: self._fit(estimator, before, given))

    def _use(self, estimator: Any) -> None:
        parts = (self._estimators[key][1] for key in reachable([estimator]) if key in self._estimators)
        self._facets.use(parts, "fit", "parameter")

    def _set(self, estimator: Any, given: dict[str, object]) -> None:
        everything = estimator.get_params()
        for key in given:
            outer, _, name = key.rpartition("__")
            owner = everything[outer] if outer else estimator
            _, path = self._estimators.get(id(owner), (None, None))
            if path and self._facets.overwrite([(path, f"parameter {name}")]):
                self._parameters.setdefault(id(owner), set()).add(name)

    def _fit(self, estimator: Any, before: dict[int, Any], given: tuple[Any, ...]) -> None:
        """Note a fit. `before` has the objects that the estimator held when it began."""
        paths = [self._estimators[key][1] for key in before if key in self._estimators]
        parts = [each for each in before.values() if is_estimator(each)]
        # It may have been given itself to go on from, as by `xgb_model=`.
        arguments = [*given[0], *given[1].values()]
        is_anew = all(map(_refits, parts)) and not any(id(each) in before for each in arguments)
        if is_anew and self._facets.overwrite([(path, "fit") for path in paths]):
            self.fitted |= {key: each for key, each in before.items() if kind_of(type(each)) is Kind.VISIBLE}
        self._facets.use(paths, "fit", "parameter")


def _refits(estimator: Any) -> bool:
    """Whether its library's file vouches that `fit` starts anew."""
    return not hasattr(type(estimator), "fit") or any(
        each(estimator) for each in traits.REFITS.all(type(estimator))
    )
