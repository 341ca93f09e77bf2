"""XGBoost's estimators. Their `fit` goes on from an earlier model only if it is given one."""

from nbgpu._files.in_c import opens_in_c
from nbgpu._files.uses import Access
from nbgpu._objects import traits
from nbgpu._util.libraries import package_of

traits.REFITS.add("xgboost", "XGBModel", lambda estimator: package_of(type(estimator).fit) == "xgboost")
opens_in_c("xgboost.core", "Booster.save_model", "1 fname", Access.SAVE)
opens_in_c("xgboost.core", "Booster.load_model", "1 fname", Access.READ)
