"""CuPy's global generator is seeded for each item: the real one on a GPU, and a stand-in anywhere."""

import importlib.util
import os

import pytest

from tests.kernel import ROOT

# CuPy makes a generator at the first draw, which starts CUDA. This stand-in keeps it in the same place.
GENERATOR = """
import random
made, _random_states = [], {}
class RandomState(random.Random):
    def __init__(self, seed=None):
        made.append(seed)
        super().__init__(seed)
def get_random_state():
    return _random_states.get(0, None) or _random_states.setdefault(0, RandomState())
def reset_states():
    global _random_states
    _random_states = {}
"""
RANDOM = """
from cupy.random._generator import get_random_state, reset_states
rand = lambda: get_random_state().random()
beta = lambda a, b, size: [get_random_state().betavariate(a, b) for _ in range(size)]
seed = lambda number: get_random_state().seed(number)
"""
DRAW = "import cupy\n[float(cupy.random.rand()), *map(float, cupy.random.beta(2.0, 3.0, 3))]"
LOADER = """
import functools, time
@functools.cache
def load():
    import cupy
    time.sleep(0.05)  # so that its value is worth keeping
    return float(cupy.random.rand())
"""


def mapped(notebook, body, over="j in range(3)"):
    notebook.run(f"%%gpu_map -o r {over}\n{body}")
    return notebook.value("list(r)")


@pytest.fixture
def stand_in(new_notebook, tmp_path):
    package = tmp_path / "site-packages" / "cupy"
    (package / "random").mkdir(parents=True)
    (package / "__init__.py").write_text("from cupy import random")
    (package / "random" / "__init__.py").write_text(RANDOM)
    (package / "random" / "_generator.py").write_text(GENERATOR)
    notebook = new_notebook(NBGPU_START="spawn", PYTHONPATH=f"{package.parent}{os.pathsep}{ROOT}")
    notebook.run("import sys\n%gpu_pool -n 2 --gpus none")
    return notebook


@pytest.fixture
def real(new_notebook):
    if importlib.util.find_spec("cupy") is None:
        pytest.skip("needs CuPy")
    notebook = new_notebook()
    notebook.run("%gpu_pool -n 2 --gpus 0")
    return notebook


@pytest.mark.parametrize("cupy", ["stand_in", pytest.param("real", marks=pytest.mark.gpu)])
def test_each_item_has_its_own_stream_which_the_seed_decides(request, cupy):
    notebook, over = request.getfixturevalue(cupy), "j in range(6) --seed 3"
    first = mapped(notebook, DRAW, over)  # The first items import CuPy.
    assert len({number for numbers in first for number in numbers}) == 24
    assert mapped(notebook, DRAW, over) == first
    assert (
        mapped(notebook, f"import cupy\ncupy.random.reset_states() if j == 0 else 0\n{DRAW}", over)[1:]
        == first[1:]
    )
    assert mapped(notebook, DRAW, "j in range(6) --seed 4")[0] != first[0]
    own = mapped(notebook, f"import cupy\ncupy.random.seed(5)\n{DRAW}")
    assert own == [own[0]] * 3

    notebook.run(LOADER)
    with_loader = mapped(notebook, f"loaded = load()\n{DRAW}, loaded", over)
    assert [numbers for numbers, _ in with_loader] == first
    assert len({loaded for _, loaded in with_loader}) == 1


def test_seeding_neither_imports_cupy_nor_makes_a_generator(stand_in):
    assert mapped(stand_in, "'cupy' in sys.modules") == [False] * 3
    assert mapped(stand_in, "import cupy\nlen(cupy.random._generator.made)", "j in range(6)") == [0] * 6
