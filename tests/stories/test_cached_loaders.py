"""A function under `functools.cache` loads once for a worker, and no item can tell."""

import pytest

from tests.stories.test_copy_reuse import openings

LOADER = """
import functools, random, time, torch
@functools.cache
def get_model(size=2):
    with open("opened-model", "a") as file: file.write("x")
    time.sleep(0.01)
    return torch.nn.Linear(size, 1)
"""


def test_a_cached_loader_runs_once_in_each_worker_and_gives_all_items_one_model(notebook):
    notebook.run(LOADER)
    body = "get_model().weight.tolist(), get_model() is get_model(), random.random(), torch.rand(1).item()"
    notebook.run(f"%%gpu_map j in range(12) -o r --seed 1\n{body}")
    assert openings(notebook, "model") <= 2
    assert notebook.value("len({str(each[:2]) for each in r}), len({each[2:] for each in r})") == (1, 12)
    notebook.run(f"%%gpu_map j in range(3) -o again --seed 1 --isolate\n{body}")
    assert notebook.value("again == r[:3]")


@pytest.mark.parametrize(
    ("setup", "body", "expected"),
    [
        ("def load(): return [0]", "load().append(j)\nlen(load())", [2] * 6),
        ("def load(): return [j]", "load()[0]", list(range(6))),
        ("def load(): return helper()\ndef helper(): return [j]", "load()[0]", list(range(6))),
        ("def load(): return cfg['n']\ncfg = {'n': 0}", "if j > 2: cfg['n'] = j\nload()", [0, 0, 0, 3, 4, 5]),
        ("def load():\n    global extra\n    extra = 7", "load()\nextra", [7] * 6),
        ("def load(): os.environ['LOADED'] = '1'", "load()\nos.environ['LOADED']", ["1"] * 6),
        ("def load(): return box\nbox = [1]", "load() is box", [True] * 6),
        (
            "def load(): return random.random()",
            "random.seed(j)\nload() == random.Random(j).random()",
            [True] * 6,
        ),
        ("def load(): return os.environ.get('J')", "os.environ['J'] = str(j)\nload()", list("012345")),
        ("def load(): return [sys.round]", "sys.round = j\nload.cache_clear()\nload()[0]", list(range(6))),
        ("def load(): return tempfile.mkdtemp(dir='.')", "os.rmdir(load())", [None] * 6),
        (
            "def load(): return [inner()]\n@functools.cache\ndef inner(): return [0]",
            "inner() is load()[0]",
            [True] * 6,
        ),
    ],
)
def test_a_cached_value_is_not_kept_where_an_item_could_tell(notebook, setup, body, expected):
    notebook.run(f"import functools, random, tempfile\n@functools.cache\n{setup}")
    notebook.run(f"%%gpu_map j in range(6) -o r\n{body}")
    assert notebook.value("list(r)") == expected


@pytest.mark.parametrize(
    "block", ["torch.autocast('cpu')", "torch.device('meta')", "torch.inference_mode()", "torch.no_grad()"]
)
def test_a_cached_value_is_not_reused_in_other_surroundings(notebook, block):
    notebook.run(f"""
import contextlib, functools, torch
@functools.cache
def load():
    x = torch.ones(2, 2, requires_grad=True) @ torch.ones(2, 2)
    return [x.dtype, x.device, x.is_inference(), x.requires_grad]
def item(j):
    with {block} if j % 3 else contextlib.nullcontext():
        return load()
plain = [load.cache_clear() or item(j) for j in range(9)]""")
    assert notebook.value("list(nbgpu.map(item, range(9))) == plain, plain[0] != plain[1]") == (True, True)


def test_a_cached_value_follows_the_lasting_object_that_it_is_made_from(light_notebook):
    notebook = light_notebook(CUDA_VISIBLE_DEVICES="")
    notebook.run("%gpu_pool -n 1")
    notebook.run("%%gpu_setup\nstate = {}")
    notebook.run("import functools\n@functools.cache\ndef load(): return [state['j']]")
    notebook.run("%%gpu_map j in range(4) -o r\nstate['j'] = j\nload()[0]")
    assert notebook.value("list(r)") == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("body", "most"),
    [
        ("get_model(2 + j % 2)", 4),
        ("get_model(2), get_model(3)", 2),
        ("random.random(), get_model()", 1),
        ("torch.manual_seed(0), get_model()", 1),
    ],
)
def test_models_that_items_come_back_to_are_kept(notebook, body, most):
    notebook.run(LOADER)
    notebook.run(f"%%gpu_map j in range(24) -o r\n{body}")
    assert openings(notebook, "model") <= 2 * most


def test_an_item_that_seeds_gets_the_plain_loops_model_and_numbers(notebook):
    notebook.run(f"""{LOADER}
def item(j):
    torch.manual_seed(j // 4)
    return get_model().weight.tolist(), torch.rand(1).item()
plain = [get_model.cache_clear() or item(j) for j in range(12)]""")
    assert notebook.value("list(nbgpu.map(item, range(12))) == plain")


def test_a_model_that_no_item_comes_back_to_is_dropped_before_the_next_is_loaded(notebook):
    notebook.run("""
import functools, gc, time
class Model: pass
@functools.cache
def load(j):
    time.sleep(0.01)
    return Model()""")
    notebook.run("%%gpu_map j in range(9) -o r\nload(j)\nsum(type(x) is Model for x in gc.get_objects())")
    assert notebook.value("list(r)") == [1] * 9


def test_cached_functions_recurse_as_deep_as_in_the_notebook(notebook):
    notebook.run("""
import functools
@functools.cache
def even(n): return n == 0 or odd(n - 1)
@functools.cache
def odd(n): return n > 0 and even(n - 1)
depth = sys.getrecursionlimit() // 3""")
    assert notebook.value("list(nbgpu.map(even, [depth] * 6)) == [even(depth)] * 6")


def test_a_cached_function_that_comes_home_is_a_plain_one(notebook):
    notebook.run(LOADER + "[home] = nbgpu.map(lambda _: get_model, [0])\nhome(), home.cache_clear()")
    assert notebook.value("home.cache_info().currsize, home.cache_clear.__self__ is home") == (0, True)


@pytest.mark.gpu
@pytest.mark.parametrize("options", ["", "--isolate"])
def test_a_seed_that_an_item_gives_before_cuda_starts_outlasts_a_cached_call(notebook, options):
    notebook.run(f"""{LOADER}
def item(j):
    torch.manual_seed(j)
    return get_model().cuda().in_features, torch.rand(1, device="cuda").item()
plain = [item(j) for j in range(4)]""")
    notebook.run(f"%%gpu_map j in range(4) -o r {options}\nitem(j)")
    assert notebook.value("list(r) == plain")
