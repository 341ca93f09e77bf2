"""A library that has renamed a private name gets an error, and no wrong result."""

import sys
import types

import pytest
import torch

import nbgpu
from nbgpu._environment.settings import notebook_settings
from nbgpu._libraries import optuna as optunas_names
from nbgpu._libraries.torch import settings as torch_settings
from nbgpu._transfer.memory.payload import Route
from nbgpu._transfer.pickling.serializer import Serializer
from nbgpu._util.torch_internals import is_before


@pytest.fixture
def fresh_adapters(monkeypatch):
    monkeypatch.setattr(notebook_settings, "_last", {})


def test_settings_that_cannot_be_read_stop_the_call(fresh_adapters, monkeypatch):
    pandas = pytest.importorskip("pandas")
    assert "pandas" in notebook_settings.capture()
    notebook_settings._last.clear()
    monkeypatch.delattr(pandas._config.config, "_global_config")
    with pytest.raises(nbgpu.Error, match=f"pandas {pandas.__version__}: its settings .*_global_config"):
        notebook_settings.capture()


@pytest.mark.parametrize("name", ["wandb", "keras", "mlflow", "jax"])
def test_a_folder_or_file_with_a_librarys_name_is_no_library(name, fresh_adapters, monkeypatch):
    monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    assert name not in notebook_settings.capture()


@pytest.mark.skipif(is_before(2, 10), reason="an older torch lacks some switches anyway")
@pytest.mark.parametrize(
    "name", ["_get_cudnn_allow_tf32", "_set_sdp_use_flash", "_get_fp32_precision_getter"]
)
def test_a_renamed_switch_of_torch(name, monkeypatch):
    monkeypatch.delattr(torch._C, name)
    with pytest.raises(nbgpu.Error, match=f"torch .*{name}"):
        torch_settings._settings.__wrapped__(torch)


def test_a_renamed_stop_flag_of_optuna():
    study = pytest.importorskip("optuna").create_study()
    with optunas_names.optimizing(study):
        study.stop()
    assert optunas_names.is_stopped(study)
    del study._stop_flag
    with pytest.raises(nbgpu.Error, match="optuna .*_stop_flag"), optunas_names.optimizing(study):
        pass


@pytest.fixture
def operator():
    names = {"__name__": "__main__", "torch": torch}
    exec("def twice(x: torch.Tensor) -> torch.Tensor: return 2 * x", names)
    operator = torch.library.custom_op("private_names::twice", names["twice"], mutates_args=())
    if not hasattr(operator, "register_autocast"):
        pytest.skip("this torch has no autocast for operators")
    return operator


def sent(operator):
    serializer = Serializer(Route())
    serializer.homeward = False
    return serializer.reducer_override(operator)


def test_an_operator_takes_its_autocast_along(operator):
    operator.register_autocast("cpu", torch.bfloat16)
    assert sent(operator)[1][-1] == {"cpu": torch.bfloat16}


@pytest.mark.parametrize("part", ["_autocast", "_vmap_fn", "_backward_fn"])
def test_a_renamed_part_of_an_operator(operator, part):
    for name in [name for name in vars(operator) if name.startswith(part)]:
        delattr(operator, name)
    with pytest.raises(nbgpu.Error, match=f"torch .*{part}"):
        sent(operator)
