"""Each item has random streams of its own, which the notebook's seeds decide."""

import pytest

from tests.stories.loop import mapped

SETUP = """
import random, numpy as np, torch
def seed(n):
    random.seed(n), np.random.seed(n), torch.manual_seed(n)
def draw(_=None):
    return random.random(), float(np.random.rand()), torch.rand((), dtype=torch.float64).item()
"""


@pytest.fixture
def notebook(notebook):
    notebook.run(SETUP)
    return notebook


def test_the_numbers_repeat_with_any_number_of_workers(notebook):
    notebook.run("seed(1)")
    expected = mapped(notebook, "draw()", "j in range(12)")
    for workers in (1, 4):
        notebook.run(f"seed(1)\nwith nbgpu.Pool({workers}) as pool: r = pool.map(draw, range(12))")
        assert notebook.value("list(r)") == expected
    assert notebook.value("seed(1) or list(nbgpu.imap(draw, range(12)))") == expected
    assert notebook.value("seed(1) or list(nbgpu.map(draw, range(2), isolate=True))") == expected[:2]


def test_no_two_items_libraries_or_calls_share_a_stream(notebook):
    notebook.run("seed(0)")
    draws = mapped(notebook, "draw()", "j in range(300)") + mapped(notebook, "draw()", "j in range(300)")
    assert len({number for numbers in draws for number in numbers}) == 1800
    starts = "int(np.random.get_state()[1][0]), torch.initial_seed()"
    assert len({number for pair in mapped(notebook, starts, "j in range(300)") for number in pair}) == 600


def test_each_library_follows_its_own_seed(notebook):
    first = notebook.value("seed(1) or nbgpu.map(draw, [0])[0]")
    second = notebook.value("seed(1) or np.random.seed(2) or nbgpu.map(draw, [0])[0]")
    assert [a == b for a, b in zip(first, second, strict=True)] == [True, False, True]


def test_the_notebooks_generators_move_alike_for_any_number_of_items(notebook):
    after = [notebook.value(f"seed(1) or nbgpu.map(draw, range({n})) and draw()") for n in (1, 50)]
    assert after[0] == after[1]


def test_seeding_in_the_body_gives_the_loops_numbers(notebook):
    assert mapped(notebook, "seed(5)\ndraw()") == [notebook.value("seed(5) or draw()")] * 3


def test_names_taken_from_the_global_generators_draw_from_the_items_stream(notebook):
    notebook.run("from random import random as a, gauss\nfrom numpy.random import rand as b\nseed(1)")
    notebook.run("c = torch.default_generator")
    taken = mapped(notebook, "a(), float(b()), torch.rand((), generator=c, dtype=torch.float64).item()")
    notebook.run("seed(1)")
    assert taken == mapped(notebook, "draw()")


def test_a_retry_draws_the_same_numbers(notebook):
    notebook.run("seed(1)")
    expected = mapped(notebook, "draw()", "j in range(4)")
    body = "x = draw()\nif not os.path.exists(f'tried{j}'):\n    os.mkdir(f'tried{j}')\n    1 / 0\nx"
    notebook.run("seed(1)")
    assert mapped(notebook, body, "j in range(4) --retries 1") == expected
    notebook.run("seed(1)\nbad = 2")
    notebook.run("%%gpu_map -o r j in range(4) --keep-going\n1 / (j - bad)\ndraw()")
    assert notebook.value("list(r.errors)") == [2]
    notebook.run("bad = -1\nseed(9)")
    assert notebook.value("list(r.retry())") == expected


def test_a_given_seed_replaces_the_draw(notebook):
    notebook.run("seed(1)")
    first = mapped(notebook, "draw()", "j in range(3) --seed 0")
    assert notebook.value("draw()") == notebook.value("seed(1) or draw()")
    assert mapped(notebook, "draw()", "j in range(3) --seed 0") == first
    assert not set(mapped(notebook, "draw()", "j in range(3) --seed 1")) & set(first)


def test_without_seeding_nothing_repeats(notebook):
    draws = []
    for _ in range(2):
        notebook.run("seed(1)")
        draws += mapped(notebook, "draw()", "j in range(20) --seed off")
    assert len({number for numbers in draws for number in numbers}) == 120
    assert notebook.value("draw()") == notebook.value("seed(1) or draw()")


def test_a_pools_workers_hash_alike(notebook):
    notebook.run("%%gpu_all -o r\nhash('text')")
    assert notebook.value("len(r), len(set(r))") == (2, 1)


def test_spawned_workers_hash_alike_and_seed_a_library_that_the_body_imports(new_notebook):
    notebook = new_notebook(NBGPU_START="spawn", PYTHONHASHSEED=None)
    notebook.run("%gpu_pool -n 2")
    notebook.run("%%gpu_all -o r\nhash('text')")
    assert notebook.value("len(r), len(set(r))") == (2, 1)
    body = "import numpy\nfloat(numpy.random.rand())"
    assert mapped(notebook, body, "j in range(4) --seed 3") == mapped(
        notebook, body, "j in range(4) --seed 3"
    )
