"""The libraries whose settings a call brings along. Each file holds one subclass of `Adapter`."""

from nbgpu._environment.settings.adapter import Adapter
from nbgpu._libraries.decimal import Decimal
from nbgpu._libraries.jax import Jax
from nbgpu._libraries.keras import Keras
from nbgpu._libraries.matplotlib import Matplotlib
from nbgpu._libraries.mlflow import Mlflow
from nbgpu._libraries.numpy import Numpy
from nbgpu._libraries.optuna import Optuna
from nbgpu._libraries.pandas import Pandas
from nbgpu._libraries.sklearn import Sklearn
from nbgpu._libraries.torch import Torch
from nbgpu._libraries.transformers import Transformers
from nbgpu._libraries.wandb import Wandb

ADAPTERS: tuple[type[Adapter], ...] = (
    *(Torch, Numpy, Decimal, Pandas, Sklearn, Matplotlib),
    *(Jax, Keras, Optuna, Transformers, Mlflow, Wandb),
)
