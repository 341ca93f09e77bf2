"""The libraries whose settings a call brings along. Each file holds one subclass of `Adapter`."""

from nbgpu._environment.libraries.adapter import Adapter
from nbgpu._environment.libraries.decimal import Decimal
from nbgpu._environment.libraries.jax import Jax
from nbgpu._environment.libraries.keras import Keras
from nbgpu._environment.libraries.matplotlib import Matplotlib
from nbgpu._environment.libraries.mlflow import Mlflow
from nbgpu._environment.libraries.numpy import Numpy
from nbgpu._environment.libraries.optuna import Optuna
from nbgpu._environment.libraries.pandas import Pandas
from nbgpu._environment.libraries.sklearn import Sklearn
from nbgpu._environment.libraries.torch import Torch
from nbgpu._environment.libraries.transformers import Transformers
from nbgpu._environment.libraries.wandb import Wandb

ADAPTERS: tuple[type[Adapter], ...] = (
    *(Torch, Numpy, Decimal, Pandas, Sklearn, Matplotlib),
    *(Jax, Keras, Optuna, Transformers, Mlflow, Wandb),
)
