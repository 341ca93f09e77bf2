"""LightGBM's estimators. Their `fit` goes on from an earlier model only if it is given one."""

from nbgpu._objects import traits
from nbgpu._util.libraries import package_of

traits.REFITS.add("lightgbm", "LGBMModel", lambda estimator: package_of(type(estimator).fit) == "lightgbm")
