"""For tests of libraries that are slow to import, or that change the kernel which imports them."""

import importlib.util
import re

import pytest

from tests.kernel import kernel_for_many_tests

OFFLINE = {
    "JAX_PLATFORMS": "cpu",
    "KERAS_BACKEND": "torch",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_SILENT": "true",
}


def needs(*modules):
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def names_of(table):
    """A table's names as parameters. A story whose code uses a large library is marked `libraries`."""
    large = re.compile(r"sklearn|matplotlib|torch\.optim|deterministic_algorithms")
    return [
        pytest.param(name, marks=pytest.mark.libraries if large.search(str(story)) else ())
        for name, story in table.items()
    ]


def own_kernel(folder, pool_options):
    """The body of a fixture: a kernel whose libraries reach no server and keep their files in `folder`."""
    homes = dict.fromkeys(
        ("KERAS_HOME", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"), str(folder)
    )
    variables = OFFLINE | homes
    kernel = kernel_for_many_tests(folder, variables)
    try:
        if "--ray" in pool_options:  # The notebook's variables do not reach a cluster.
            pool_options += "".join(f" --env {name}={value}" for name, value in variables.items())
        kernel.run(f"import os, sys, nbgpu\n%gpu_pool {pool_options}")
        yield kernel
    finally:
        kernel.close()
