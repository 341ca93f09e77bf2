"""The notebook's folder, variables and torch settings reach warm workers, and no item's changes last."""

import pytest

from tests.stories.libraries import names_of
from tests.stories.loop import check_a_setting_arrives, mapped

# How to read it, how to change it, and how to change it back.
TORCH_SETTINGS = {
    "dtype": (
        "str(torch.ones(1).dtype)",
        "torch.set_default_dtype(torch.float64)",
        "torch.set_default_dtype(torch.float32)",
    ),
    "device": (
        "str(torch.ones(1).device)",
        "torch.set_default_device('meta')",
        "torch.set_default_device(None)",
    ),
    "grad": ("torch.is_grad_enabled()", "torch.set_grad_enabled(False)", "torch.set_grad_enabled(True)"),
    "matmul precision": (
        "torch.get_float32_matmul_precision()",
        "torch.set_float32_matmul_precision('medium')",
        "torch.set_float32_matmul_precision('highest')",
    ),
    "determinism": (
        "torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()",
        "torch.use_deterministic_algorithms(True, warn_only=True)",
        "torch.use_deterministic_algorithms(False)",
    ),
    **{
        flag: (f"torch.backends.{flag}", *[f"torch.backends.{flag} ^= True"] * 2)
        for flag in ("cuda.matmul.allow_tf32", "cudnn.allow_tf32", "cudnn.benchmark", "cudnn.deterministic")
    },
}


@pytest.mark.parametrize("name", names_of(TORCH_SETTINGS))
def test_a_torch_setting_comes_from_the_notebook_alone(notebook, name):
    read, change, undo = TORCH_SETTINGS[name]
    notebook.run("import torch")
    usual = notebook.value(read)
    assert mapped(notebook, f"seen = {read}\n{change}\nseen", "j in range(6)") == [usual] * 6
    check_a_setting_arrives(notebook, read, change, undo, usual)
    assert mapped(notebook, read, "j in range(6)") == [usual] * 6


def test_a_with_block_around_the_call_acts_on_its_items(notebook):
    notebook.run("""
import torch
net = torch.nn.Linear(2, 2)
def f(j): return str((out := net(torch.ones(2))).dtype), out.requires_grad
with torch.autocast("cpu"), torch.inference_mode():
    inside = nbgpu.map(f, range(4))
""")
    assert notebook.value("list(inside)") == [("torch.bfloat16", False)] * 4
    assert notebook.value("list(nbgpu.map(f, range(4)))") == [("torch.float32", True)] * 4


def test_an_items_thread_count_is_not_the_next_ones(notebook):
    body = "import torch\nseen = torch.get_num_threads()\ntorch.set_num_threads(seen + 1)\nseen"
    assert len(set(mapped(notebook, body, "j in range(6)"))) == 1


def test_the_working_directory(notebook):
    for name in "ab":
        (notebook.folder / name).mkdir()
        (notebook.folder / name / "file").write_text(name)
        notebook.run(f"os.chdir({str(notebook.folder / name)!r})")
        body = "with open('file') as file: text = file.read()\nos.chdir('..')\ntext"
        assert mapped(notebook, body, "j in range(6)") == [name] * 6


def test_the_path(notebook):
    body = "sys.path.append('mine')\nsys.path.count('mine')"
    assert mapped(notebook, body, "j in range(6)") == [1] * 6


@pytest.mark.local
def test_the_variables(notebook):
    body = "seen = os.environ.get('STORY')\nos.environ['STORY'] = 'an item'\nseen"
    for change, value in [("['STORY'] = 'a'", "a"), ("['STORY'] = 'b'", "b"), (".pop('STORY')", None)]:
        notebook.run(f"os.environ{change}")
        assert mapped(notebook, body, "j in range(6)") == [value] * 6


def test_a_start_up_variable_restarts_the_workers_and_their_own_win(new_notebook):
    notebook = new_notebook(STORY="notebook", MKL_CBWR=None)
    notebook.run("%gpu_pool -n 1 --env STORY=worker{worker}")
    body = "os.getpid(), os.environ['STORY'], os.environ.get('MKL_CBWR')"
    notebook.run("import os")
    [(first, *seen)] = mapped(notebook, body, "j in [0]")
    assert seen == ["worker0", None]
    notebook.run("os.environ['MKL_CBWR'] = 'AUTO'")
    text = notebook.run(f"%%gpu_map -o r j in [0]\n{body}").text
    assert text.count("MKL_CBWR has changed, so the workers restart") == 1
    [(second, *seen)] = notebook.value("list(r)")
    assert second != first and seen == ["worker0", "AUTO"]
    assert mapped(notebook, "os.getpid()", "j in [0]") == [second]
