"""Names that last in the workers."""

import pytest


@pytest.fixture
def fresh(notebook, forget):
    """The shared notebook, whose workers forget afterwards what the test has left in them."""
    return notebook


def test_items_and_notebook_functions_see_the_very_objects(fresh):
    fresh.run("def count():\n    seen.append(1)\n    return len(seen)")
    fresh.run("%%gpu_setup\nseen = []")
    fresh.run("%%gpu_map i in range(6)\ncount()")
    fresh.run("%%gpu_all -o r\nlen(seen)")
    assert fresh.value("sum(r)") == 6

    fresh.run("seen = (i for i in 'cannot be sent')")
    cell = fresh.run("%%gpu_map i in range(2) -o r\nseen = type(seen).__name__\nseen")
    assert (fresh.value("list(r)"), cell.text.count("hides the notebook's")) == (["list", "list"], 1)
    assert fresh.value("list(nbgpu.map(lambda i: type(seen).__name__, range(4)))") == ["list"] * 4


def test_a_lasting_function_reads_the_items_names_and_the_notebooks(fresh):
    fresh.run("SCALE = 2\nclass Model:\n    def __call__(self): return SCALE * i")
    fresh.run("%%gpu_setup\nmodel = Model()")
    fresh.run("SCALE = 3")
    fresh.run("%%gpu_map i in range(3) -o r\nmodel(), model")
    assert fresh.value("[(value, type(model) is Model) for value, model in r]") == [
        (0, True),
        (3, True),
        (6, True),
    ]


def test_setup_calls_that_only_look_alike_are_all_replayed(fresh):
    fresh.run("""
from functools import partial
def load(names): return dict.fromkeys(names, 1)
def loader(name): return lambda: load(name)
class Loader:
    def __init__(self, name): self.name = name
    def load(self): return load(self.name)
for name in "abc":
    nbgpu.setup(load, {name})  # Each set is freed, and the next may get its address.
for name in "def":
    nbgpu.setup(partial(load, name))
for name in "gh":
    nbgpu.setup(loader(name))
for name in "ij":
    nbgpu.setup(lambda name=name: load(name))
for name in "kl":
    nbgpu.setup(Loader(name).load)
for name in "mn":
    module = {"__name__": f"module_{name}"}
    exec(f"def prepare(): return dict({name}=1)", module)
    nbgpu.setup(module["prepare"])
""")
    fresh.run("%gpu_pool restart")
    assert fresh.value("nbgpu.map(lambda _: sum([a, b, c, d, e, f, g, h, i, j, k, l, m, n]), [0])[0]") == 14


def test_a_setup_call_that_is_made_again_is_replayed_once(fresh):
    fresh.run("from functools import partial\nlisted, unique = [0], {0, 1}")
    for _ in range(2):
        fresh.run("""
def count(steps): return {"total": globals().get("total", 0) + len(steps)}
nbgpu.setup(count, listed)
nbgpu.setup(count, unique)
nbgpu.setup(partial(count, steps="four"))
nbgpu.setup(lambda: count(range(8)))
""")
    fresh.run("%gpu_pool restart")
    assert fresh.value("nbgpu.map(lambda _: total, [0])[0]") == 15


def test_new_workers_replay_the_steps_in_order_with_the_values_first_captured(fresh):
    fresh.run("base = 1\ndef more(n): return {'b': a + n}")
    fresh.run("%%gpu_setup\na = base")
    fresh.run("base = 100; nbgpu.setup(more, 10)")
    fresh.run("%%gpu_map i in range(2) --keep-going\nos._exit(1)")
    assert fresh.value("list(nbgpu.map(lambda i: (a, b), range(4)))") == [(1, 11)] * 4
    assert fresh.value("list(nbgpu.map(lambda i: b, range(2), isolate=True))") == [11, 11]

    fresh.run("%%gpu_setup\na = base")  # It keeps its place, before `more`.
    fresh.run("%gpu_pool restart")
    assert fresh.value("list(nbgpu.map(lambda i: (a, b), range(4)))") == [(100, 110)] * 4

    fresh.run("%gpu_pool stop")
    assert fresh.fail("nbgpu.map(lambda i: a, [0])").error == "NameError"


def test_a_name_that_two_steps_bind_is_replayed_as_the_last_run_left_it(fresh):
    small, large = "%%gpu_setup\nmodel = 'small'", "%%gpu_setup\nmodel, extra = 'large', 1"
    fresh.run(small)
    fresh.run(large)
    for cell, model in ((small, "small"), (large, "large")):
        fresh.run(cell)
        for isolate in (False, True):
            assert fresh.value(f"nbgpu.map(lambda i: (model, extra), [0], isolate={isolate})") == [(model, 1)]


def test_a_setup_that_fails_anywhere_is_kept_nowhere(fresh):
    fresh.run("%%gpu_setup\na = 'old'")
    cell = fresh.fail("%%gpu_setup\na = b = 'new'\nassert nbgpu.worker().index == 0, 'no luck'")
    assert (cell.error, "no luck" in cell.message) == ("AssertionError", True)
    assert "not kept" in cell.traceback + cell.text
    for _ in range(2):
        fresh.run("%%gpu_all -o r\na, 'b' in globals()")
        assert fresh.value("list(r)") == [("old", False)] * 2
        fresh.run("%gpu_pool restart")


def test_a_setup_that_cannot_be_replayed_ends_the_call_with_its_error(fresh):
    (fresh.folder / "weights").touch()
    fresh.run(f"%%gpu_setup\nopen({str(fresh.folder / 'weights')!r}).close()")
    (fresh.folder / "weights").unlink()
    cell = fresh.fail("%gpu_pool restart")
    assert (cell.error, "FileNotFoundError" in cell.message) == ("WorkerDied", True)
    (fresh.folder / "weights").touch()


def test_what_a_setup_does_to_its_process_lasts(fresh):
    fresh.run("%%gpu_setup\nimport torch\ntorch.set_grad_enabled(False); os.environ['MINE'] = 'yes'")
    fresh.run("import torch")
    fresh.run("%%gpu_map i in range(4) -o r\ntorch.is_grad_enabled(), os.environ['MINE']")
    assert fresh.value("list(r)") == [(False, "yes")] * 4


def test_a_name_of_gpu_all_is_lost_with_its_worker_and_says_so(fresh):
    fresh.run("%%gpu_setup\nweights = 'untrained'")
    fresh.run("%%gpu_all\nweights = 'trained'")
    fresh.fail("%%gpu_all --on 1\nos._exit(1)")
    cell = fresh.fail("%%gpu_all -o r\nweights")
    assert "`weights` was bound by %%gpu_all, which is never replayed" in cell.message
    assert fresh.value("r.completed") == {0: "trained"}
    fresh.run("%%gpu_all\nweights = 'again'")
    assert fresh.value("list(nbgpu.map(lambda i: weights, range(4)))") == ["again"] * 4


def test_an_import_of_gpu_all_that_the_notebook_has_too_survives_a_restart(fresh):
    fresh.run("import math, cmath as numbers\nfrom fractions import Fraction")
    fresh.run("%%gpu_all\nimport math, math as numbers\nfrom fractions import Fraction")
    assert fresh.value("nbgpu.map(lambda i: numbers.__name__, [0])") == ["math"]
    fresh.run("%gpu_pool restart")
    assert fresh.value("nbgpu.map(lambda i: math.ceil(Fraction(i, 2)), range(4))") == [0, 1, 1, 2]
    assert "`numbers` was bound by %%gpu_all" in fresh.fail("nbgpu.map(lambda i: numbers, [0])").message


@pytest.mark.local
def test_a_pool_with_new_options_has_no_gpu_all_work_to_lose(light_notebook):
    notebook = light_notebook()
    notebook.run("import nbgpu, os\n%gpu_pool -n 2")
    notebook.run("%%gpu_all\nweights = 'trained'")
    notebook.run("%gpu_pool -n 1")
    text = notebook.fail("nbgpu.map(os._exit, [1])").text + notebook.run("nbgpu.map(abs, [1])").text
    assert "exited with code 1" in text and "%%gpu_all" not in text


def test_each_isolated_item_has_a_new_process(notebook):
    notebook.run(
        "%%gpu_map i in range(4) -o r --isolate\n"
        "sys.marks = [*vars(sys).get('marks', []), i]\nos.getpid(), sys.marks"
    )
    assert notebook.value("len({pid for pid, _ in r}), [marks for _, marks in r]") == (
        4,
        [[0], [1], [2], [3]],
    )


def test_a_group_lasts_over_cells_and_listens_on_loopback(fresh):
    fresh.run("import psutil, torch, torch.distributed as dist")
    fresh.run("%%gpu_all --distributed\ntotal = torch.tensor([dist.get_rank() + 1.0])")
    fresh.run("""%%gpu_all -o r
dist.all_reduce(total)
sockets = getattr(psutil.Process(), "net_connections", None) or psutil.Process().connections
total.item(), os.environ["LOCAL_RANK"], {c.laddr.ip for c in sockets() if c.status == "LISTEN"}""")
    assert fresh.value("[each[:2] for each in r]") == [(3, "0"), (3, "0")]
    assert fresh.value("all(ip.startswith('127.') for each in r for ip in each[2])")


def test_a_failed_rank_ends_those_that_wait_for_it(fresh):
    fresh.run("import torch.distributed as dist")
    cell = fresh.fail(
        "%%gpu_all --distributed\nif dist.get_rank() == 1: raise KeyError('first')\ndist.barrier()"
    )
    assert (cell.error, "Worker 0 had to be replaced" in cell.text) == ("KeyError", True)
    fresh.run("%%gpu_all --distributed -o r\ndist.barrier(); dist.get_world_size()")
    assert fresh.value("list(r)") == [2, 2]
    assert "kept its names" in fresh.fail("%%gpu_all\nmisspelt").text
    fresh.run("%%gpu_all\ndist.barrier()")


def test_the_items_of_a_map_are_no_ranks_and_the_group_is_still_there_afterwards(fresh):
    role = "dist.is_initialized(), os.environ.get('WORLD_SIZE')"
    fresh.run("import torch.distributed as dist")
    fresh.run("%%gpu_all --distributed\npass")
    fresh.run(f"%%gpu_map i in range(4) -o r\n{role}")
    assert fresh.value("list(r)") == [(False, None)] * 4
    fresh.run(f"%%gpu_all -o r\ndist.barrier()\n{role}")
    assert fresh.value("list(r)") == [(True, "2")] * 2


def test_the_status_lists_only_names_that_have_outlasted_a_restart(fresh):
    fresh.run("%%gpu_setup\nstays = 1")
    fresh.run("%%gpu_all\ngoes = returns = 1")
    fresh.run("%gpu_pool restart")
    fresh.run("%%gpu_all\nreturns = 2")
    assert "Lasting names: returns, stays" in fresh.value("repr(nbgpu.default_pool().status())")
