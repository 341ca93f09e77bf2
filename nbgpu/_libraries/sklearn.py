"""scikit-learn: its configuration, and what a whole loop asks about an estimator."""

import sys
from typing import Any

from nbgpu._environment.settings.adapter import Adapter, Settings, register
from nbgpu._objects import traits
from nbgpu._util.libraries import package_of, private


@register
class Sklearn(Adapter):
    name = "sklearn"
    has_blocks = True
    decisive = ("transform_output",)

    def read(self) -> Settings:
        config: Settings = self.module.get_config()
        return config

    def write(self, name: str, value: Any) -> None:
        self.module.set_config(**{name: value})

    def variable(self, name: str) -> str:
        return f"SKLEARN_{name.upper()}"


@traits.REFITS.register("sklearn", "BaseEstimator")
def _starts_anew(estimator: Any) -> bool:
    """Others' subclasses have promised nothing, and a frozen estimator ignores `fit`."""
    is_own = package_of(type(estimator).fit) == "sklearn" and type(estimator).__name__ != "FrozenEstimator"
    return is_own and not getattr(estimator, "warm_start", False)


@traits.LASTING_STATE.register("sklearn", "KDTree BallTree")
def _size_of_tree(tree: Any, owner: object) -> object:
    """A neighbours tree is built once, and a query only moves the statistics in its pickle.

    Those are nobody's concern where the tree is private to an estimator.
    """
    return [tree.data.shape] if owner is None or is_estimator(owner) else None


def is_estimator(value: object) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("sklearn.base"), "BaseEstimator", ()))


def parameter_names(estimator: object) -> list[str]:
    """The estimator's own parameters. Unlike `get_params`, this reads none of its attributes."""
    return list(private(type(estimator), "_get_param_names")())
