"""A name that IPython, ipykernel, joblib or torch has dropped is an error, and is never passed over."""

import importlib.util
import types

import pytest
from IPython.core import interactiveshell

import nbgpu
from nbgpu._loops.files.stand_ins import stand_ins
from nbgpu._magics.magics import GpuMagics
from nbgpu._objects.watch import Watch
from nbgpu._util import libraries, torch_internals
from nbgpu._worker import kernel
from nbgpu._worker.output import RichOutput


@pytest.fixture
def torch():
    torch_internals.check_names.cache_clear()
    return pytest.importorskip("torch")


def lacking(name):
    return pytest.raises(nbgpu.Error, match=f"nbgpu cannot work with .*: it has no `{name}`")


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        *(
            ("IPKernelApp", name)
            for name in ["init_code", "init_iopub", "outstream_class", "capture_fd_output"]
        ),
        ("HistoryManager", "hist_file"),
    ],
)
def test_no_kernel_starts_with_an_override_or_an_option_that_nothing_reads(
    monkeypatch, tmp_path, owner, name
):
    rest = {each: None for each in dir(getattr(kernel, owner)) if each != name}
    monkeypatch.setattr(kernel, owner, types.SimpleNamespace(**rest))
    with lacking(name):
        kernel.start_kernel(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "other"), [("display_pub", "_showtraceback"), ("_showtraceback", "display_pub")]
)
def test_output_is_not_handed_to_an_attribute_that_nothing_reads(name, other):
    with lacking(name):
        RichOutput(types.SimpleNamespace(**{other: None}), print)


def test_an_edited_setup_cell_is_not_taken_for_a_new_one():
    history = types.SimpleNamespace(input_hist_raw=["%%gpu_setup\nx = 1"])
    terminal, kernel = (
        GpuMagics(type(name, (), {"history_manager": history})())
        for name in ("TerminalInteractiveShell", "ZMQInteractiveShell")
    )
    assert terminal._cell_id("%%gpu_setup") is None
    with lacking("parent_header"):
        kernel._cell_id("%%gpu_setup")


@pytest.mark.parametrize("name", ["start_call", "abort_everything", "default_n_jobs"])
def test_joblib_gets_no_back_end_whose_overrides_it_would_not_use(monkeypatch, name):
    joblib = pytest.importorskip("joblib")
    with joblib.parallel_config(backend="nbgpu"):
        monkeypatch.delattr(joblib.parallel.ParallelBackendBase, name)
    with lacking(name), joblib.parallel_config(backend="nbgpu"):
        pass


def test_the_files_of_a_cell_do_not_go_unnoticed(monkeypatch):
    monkeypatch.delattr(interactiveshell, "io_open")
    with lacking("io_open"):
        stand_ins()


def test_the_files_that_torch_saves_do_not_go_unnoticed(monkeypatch, torch):
    monkeypatch.delattr(torch.serialization, "_open_zipfile_writer")
    libraries.load("torch")
    with lacking("_open_zipfile_writer"):
        stand_ins()


@pytest.mark.parametrize("name", [torch_internals.MODULE_APPLY, *torch_internals.MODULE_CALLS])
def test_no_tensor_is_watched_with_a_torch_whose_modules_have_other_names(monkeypatch, torch, name):
    monkeypatch.delattr(torch.nn.Module, name)
    with lacking(name):
        Watch([torch.zeros(1)])


def test_torch_has_the_module_that_workers_import_ahead(torch):
    assert importlib.util.find_spec(torch_internals.COMPILER)
