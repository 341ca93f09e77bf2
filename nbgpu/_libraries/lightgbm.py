"""LightGBM's estimators. Their `fit` goes on from an earlier model only if it is given one."""

from nbgpu._files.in_c import opens_in_c
from nbgpu._files.uses import Access
from nbgpu._objects import traits
from nbgpu._util.libraries import package_of

traits.REFITS.add("lightgbm", "LGBMModel", lambda estimator: package_of(type(estimator).fit) == "lightgbm")
opens_in_c("lightgbm.basic", "Booster.save_model", "1 filename", Access.SAVE)
opens_in_c("lightgbm.basic", "Booster.__init__", "3 model_file", Access.READ)
