"""Pools that add workers by themselves, with real workers on made-up GPUs."""

import pytest

from tests.kernel import IMPORT_FAKE_NVML, Notebook, wait_until
from tests.stories import inside

OUT_OF_MEMORY = "raise RuntimeError('CUDA out of memory. Tried to allocate 2.00 GiB')"
STATES = "[each.state for each in nbgpu.default_pool().status()]"


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    kernel = Notebook(tmp_path_factory.mktemp("growth"), {"CUDA_VISIBLE_DEVICES": None})
    kernel.run(f"{inside.POOLS_WITHOUT_TORCH}\n{IMPORT_FAKE_NVML}")
    yield kernel
    kernel.close()


@pytest.fixture
def notebook(kernel, tmp_path):
    kernel.folder = tmp_path
    kernel.run(f"import os\nos.chdir({str(tmp_path)!r})\n{inside.end_added_workers_after(60)}")
    kernel.run(f"{inside.free_host_memory(2**36)}\n{inside.notebook_uses_a_gpu(False)}")
    machine(kernel, gpus=1, cores=4)
    return kernel


def machine(notebook, *, gpus, cores):
    notebook.run(f"%gpu_pool stop\ncards = fake_nvml.install({gpus}); card = cards[0]\n{inside.cores(cores)}")


def workers(notebook):
    return notebook.value("len(nbgpu.default_pool().status())")


def run_until(notebook, marks, body, mark, options=""):
    """Items take as long as the body says until it has left that mark, and no time after that."""
    cell = f"%%gpu_map i in range(2000) -o r {options}\nif count({mark!r}):\n    return i\n{body}\ni"
    notebook.run(cell)
    assert marks.count(mark) and notebook.value("list(r) == list(range(2000))")


def grow(notebook, marks, count=4):
    body = f"time.sleep(0.1)\nif nbgpu.worker().index == {count - 1}: mark('grown')"
    run_until(notebook, marks, body, "grown")
    marks.clear("grown")
    wait_until(lambda: notebook.value(STATES) == ["idle"] * count)


def counts_in_a_long_call(notebook, pool=""):
    """The sizes of the pool, in a call that is long enough for it to grow."""
    notebook.run(f"%%gpu_map i in range(400) -o r {pool}\ntime.sleep(0.1 * (i < 12))\nnbgpu.worker().count")
    return notebook.value("set(r)")


def test_five_folds_from_a_generator_all_run_before_the_first_has_ended(notebook, marks):
    machine(notebook, gpus=1, cores=8)
    notebook.run("""def fit(fold):
    mark("begun"), until("begun", 5)
    return fold * fold
scores = []""")
    cell = notebook.run(
        "%%gpu_map --strict\nfor n, fold in enumerate(k for k in range(5)):\n    scores.append(fit(fold))"
    )
    assert notebook.value("scores") == [0, 1, 4, 9, 16] and len(set(marks.pids("begun"))) == 5
    assert "nbgpu:" not in cell.text


# Pickling it takes until the pool has `count` workers, or for `seconds`.
SLOW_TO_SEND = """
import time, nbgpu
class Slow:
    def __reduce__(self):
        deadline = time.monotonic() + seconds
        while len(nbgpu.default_pool().status()) < count and time.monotonic() < deadline:
            time.sleep(0.01)
        seen.append(len(nbgpu.default_pool().status()))
        return int, ()
seen = []
"""


@pytest.mark.parametrize(("gpus", "items", "count"), [(1, 6, 3), (2, 40, 4)])
def test_a_first_call_has_its_workers_start_while_it_is_prepared(notebook, gpus, items, count):
    machine(notebook, gpus=gpus, cores=4)
    notebook.run(f"{inside.notebook_uses_a_gpu(True)}\n{SLOW_TO_SEND}\ncount, seconds = {count}, 20")
    notebook.run(f"r = nbgpu.map(lambda item: item + 1, [Slow() for _ in range({items})])")
    assert notebook.value("list(r)") == [1] * items and notebook.value("set(seen)") == {count}
    places = notebook.value("[each.gpu for each in nbgpu.default_pool().status()]")
    assert places == [slot % gpus for slot in range(count)]


@pytest.mark.parametrize(
    "before",
    [
        inside.notebook_uses_a_gpu(False),
        "nbgpu.map(abs, [0])",
        "%gpu_pool --per-gpu auto\nget_ipython().run_cell_magic('gpu_setup', '', 'model = 1')",
        "card.processes[1], card.computing[1] = 2**30, 40; card.processes[os.getpid()] = 0",
        "card.processes[1] = card.total - 2**32",
    ],
    ids=["no GPU work", "a later call", "setup steps", "someone computes", "little is free"],
)
def test_when_no_worker_starts_ahead_of_a_call(notebook, before):
    notebook.run(f"{inside.notebook_uses_a_gpu(True)}\n{SLOW_TO_SEND}\ncount, seconds = 2, 0.2\n{before}")
    notebook.run("nbgpu.map(lambda item: item + 1, [Slow(), Slow(), Slow()])")
    assert notebook.value("set(seen)") == {1}


def test_workers_that_started_for_a_call_that_never_came_end_by_themselves(notebook):
    notebook.run(f"{inside.notebook_uses_a_gpu(True)}\n{SLOW_TO_SEND}\ncount, seconds = 2, 20")
    notebook.run(f"import threading\n{inside.end_added_workers_after(1)}")
    assert notebook.attempt("nbgpu.map(lambda item: item, [Slow(), threading.Lock()])").error
    assert notebook.value("seen[0]") == 2
    wait_until(lambda: workers(notebook) == 1)


@pytest.mark.parametrize(("gpus", "cores"), [(2, 6), (8, 16)])
def test_each_gpu_gets_as_many_workers_as_its_share_of_the_cores(notebook, marks, gpus, cores):
    machine(notebook, gpus=gpus, cores=cores)
    notebook.run(f"""%%gpu_map i in range({cores}) -o r
mark("begun"), until("begun", {cores})
nbgpu.worker().gpu, os.environ["CUDA_VISIBLE_DEVICES"]""")
    assert sorted(notebook.value("list(r)")) == sorted([(n, str(n)) for n in range(gpus)] * (cores // gpus))


@pytest.mark.parametrize(
    "change",
    [
        "card.processes[1], card.computing[1] = 2**30, 40",
        "card.processes[1] = card.total - 2**31",
        "card.compute_mode = __import__('pynvml').NVML_COMPUTEMODE_EXCLUSIVE_PROCESS",
    ],
    ids=["someone computes", "it is full", "it is exclusive"],
)
def test_a_gpu_without_room_keeps_its_one_worker_while_the_other_grows(notebook, marks, change):
    machine(notebook, gpus=2, cores=6)
    notebook.run(
        f"{change}\ncard.processes[os.getpid()] = 0\ncards[1].processes |= {{2: 2**30, os.getpid(): 0}}"
    )
    grow(notebook, marks)
    assert notebook.value("[each.gpu for each in nbgpu.default_pool().status()]") == [0, 1, 1, 1]


@pytest.mark.parametrize(
    "before",
    [
        *("%gpu_pool -n 1", "%gpu_pool --per-gpu 1", "%%gpu_setup\nmodel = 1", "%%gpu_all\nsys.flag = 1"),
        inside.free_host_memory(2**31),
        inside.cores(1),
    ],
    ids=["-n", "--per-gpu", "setup", "gpu_all", "host memory", "cores"],
)
def test_when_the_default_pool_does_not_grow(notebook, marks, before):
    notebook.run(before)
    assert counts_in_a_long_call(notebook) == {1}


def test_a_pool_of_ones_own_keeps_one_worker_for_each_gpu(notebook, marks):
    notebook.run("pool = nbgpu.Pool()")
    assert counts_in_a_long_call(notebook, "--pool pool") == {1}
    notebook.run("pool.terminate()")


@pytest.mark.parametrize("magic", ["%%gpu_setup", "%%gpu_all"])
def test_a_cell_whose_names_last_first_brings_it_back(notebook, marks, magic):
    grow(notebook, marks)
    notebook.run(f"{magic}\nsize = nbgpu.worker().count, mark('ran')")
    assert notebook.value("list(nbgpu.map(lambda i: size, range(3)))") == [(1, 1)] * 3
    wait_until(lambda: workers(notebook) == 1)


def test_the_added_workers_serve_the_next_call_and_end_when_there_is_no_work(notebook, marks):
    grow(notebook, marks)
    pids = notebook.value("{each.pid for each in nbgpu.default_pool().status()}")
    notebook.run("%%gpu_map i in range(4) -o r\nmark('met'), until('met', 4)\nos.getpid()")
    assert notebook.value("set(r)") == pids
    notebook.run(inside.end_added_workers_after(0.1))
    wait_until(lambda: workers(notebook) == 1)


def test_idle_workers_end_as_the_notebook_fills_the_gpu(notebook, marks):
    grow(notebook, marks)
    notebook.run(f"{inside.end_added_workers_after(1000)}\ncard.processes[os.getpid()] = card.total - 2**32")
    wait_until(lambda: workers(notebook) == 1)


def test_idle_workers_end_when_a_cell_has_lacked_gpu_memory(notebook, marks):
    grow(notebook, marks)
    assert notebook.fail("1 / 0").text == "" and workers(notebook) == 4
    assert "Run the cell again" in notebook.fail(OUT_OF_MEMORY).text and workers(notebook) == 1
    assert notebook.fail(OUT_OF_MEMORY).text == ""
    grow(notebook, marks)


def test_a_cell_that_lacks_gpu_memory_ends_no_running_item(notebook, marks):
    notebook.run("%%gpu_map i in range(4) -o job --background\nmark('begun'), until('go')\ni")
    marks.wait("begun", 4)
    assert "Run the cell again" not in notebook.fail(OUT_OF_MEMORY).text
    marks.set("go")
    assert notebook.value("list(job.result())") == [0, 1, 2, 3] and marks.count("begun") == 4


def test_added_workers_are_killed_before_the_hosts_memory_runs_out_and_their_items_run_again(notebook, marks):
    notebook.run("%%gpu_map i in range(4) -o job --background\nmark('begun'), until('go')\ni")
    marks.wait("begun", 4)
    notebook.run(inside.free_host_memory(2**20))
    wait_until(lambda: workers(notebook) == 1)
    marks.set("go")
    assert notebook.value("list(job.result())") == [0, 1, 2, 3]


def test_the_workers_share_the_cores_as_they_come(notebook, marks):
    notebook.run("""import numpy, threadpoolctl
def threads(i, among):
    mark(f"among {among}"), until(f"among {among}", among)
    numpy.ones(1)
    pools = threadpoolctl.threadpool_info()
    return {os.environ["OMP_NUM_THREADS"], *(str(each["num_threads"]) for each in pools)}""")
    machine(notebook, gpus=1, cores=2)
    assert notebook.value("list(nbgpu.map(threads, [0], [1]))") == [{"2"}]
    assert notebook.value("nbgpu.map(threads, [0, 1], [2, 2])[1]") == {"1"}
    assert notebook.value("list(nbgpu.map(lambda i: threads(i, 1), [0]))") == [{"2"}]


def test_it_goes_back_when_the_workers_only_slow_each_other(notebook, marks):
    body = """time.sleep(0.05 * nbgpu.worker().count ** 1.5)
if nbgpu.worker().count > 1:
    mark("grown")
elif count("grown"):
    mark("back")"""
    run_until(notebook, marks, body, "back")


@pytest.mark.parametrize(
    ("fault", "options"),
    [
        (OUT_OF_MEMORY, ""),
        ("raise MemoryError", ""),
        ("raise RuntimeError('CUDA error: CUDA-capable device(s) is/are busy or unavailable')", ""),
        ("raise OSError(98, 'Address already in use')", ""),
        ("os.kill(os.getpid(), signal.SIGKILL)", ""),
        ("until('never')", "--timeout 2"),
    ],
)
def test_what_fails_only_among_neighbours_costs_no_item(notebook, marks, fault, options):
    cell = notebook.run(f"""%%gpu_map i in range(8) -o r {options}
if nbgpu.worker().count > 1:
    mark("failed")
    {fault}
until("failed")
i""")
    assert notebook.value("list(r)") == list(range(8)) and "failed" not in cell.text


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.parametrize("fault", [OUT_OF_MEMORY, "os._exit(1)"])
def test_a_pass_that_runs_again_with_fewer_neighbours_has_its_effects_once(notebook, marks, fault, failing):
    notebook.run(f"""def work(i):
    print("pass", i)
    with open("log.txt", "a") as log:
        log.write(f"{{i}} ")
    open(f"{{i}}.txt", "x").close()
    mark("begun"), until("begun", 2)
    if i == {failing} and not count("failed"):
        mark("failed")
        {fault}
    until("failed")
    return i
r = []""")
    cell = notebook.run("%%gpu_map --strict\nfor i in range(6):\n    r.append(work(i))")
    assert notebook.value("r, open('log.txt').read()") == (list(range(6)), "0 1 2 3 4 5 ")
    assert cell.stdout == "".join(f"pass {i}\n" for i in range(6))


# As a tensor, it needs more memory to be added to than the notebook has beside added workers.
LARGE = f"""
class Large(list):
    def __add__(self, other):
        if len(self) == 2 and len(nbgpu.default_pool().status()) > 1:
            mark("lacked")
            {OUT_OF_MEMORY}
        return Large([*self, *other])
def work(i):
    mark("begun"), until("begun", 4), i < 3 or until("lacked")
    return [i]
features, seen = Large(), []
"""


def test_bookkeeping_that_lacks_memory_gets_that_of_the_added_workers(notebook, marks):
    notebook.run(LARGE)
    notebook.run("%%gpu_map\nfor i in range(4):\n  y = work(i)\n  seen.append(i)\n  features = features + y")
    assert notebook.value("list(features), seen") == ([0, 1, 2, 3],) * 2 and marks.count("lacked") == 1


def test_bookkeeping_waits_for_no_worker_that_the_pool_needs(notebook, marks):
    notebook.run("%gpu_pool --per-gpu auto")
    grow(notebook, marks)
    notebook.run("%%gpu_all\nshard = 1")
    notebook.run(f"{LARGE}\n{inside.await_killed_workers_for(3600)}")
    cell = notebook.fail("%%gpu_map\nfor i in range(4):\n  y = work(i)\n  features = features + y")
    assert "out of memory" in cell.message and workers(notebook) == 4


def test_bookkeeping_that_may_have_had_an_effect_is_not_repeated(notebook, marks):
    notebook.run(f"{LARGE}\nnumbers = list(range(9))")
    line = "features = features + [numbers.pop(), *y][1:]"
    cell = notebook.fail(f"%%gpu_map\nfor i in range(4):\n  y = work(i)\n  {line}")
    assert "out of memory" in cell.message and notebook.value("len(numbers)") == 6


def test_an_item_that_began_alone_takes_turns_at_a_file_with_those_that_join(notebook, marks):
    notebook.run("""%%gpu_map i in range(3) -o r
if i:
    mark("joined")
with open("scratch.txt", "w") as file:
    file.write(str(i))
if i == 0:
    until("joined"), time.sleep(0.3)
open("scratch.txt").read()""")
    assert notebook.value("list(r)") == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("before", "line"),
    [
        ("import subprocess", "subprocess.run(f'echo {i} > out.txt', shell=True)"),
        ("from subprocess import run", "run(f'echo {i} > out.txt', shell=True)"),
        ("def convert(i): os.system(f'echo {i} > out.txt')", "convert(i)"),
        ("", "!echo {i} > out.txt"),
    ],
)
def test_work_that_runs_other_programs_gets_no_neighbours(notebook, marks, before, line):
    notebook.run(f"{before}\nr = []")
    notebook.run(f"""%%gpu_map --strict
for i in range(400):
    if i < 6:
        {line}
        r.append((time.sleep(0.2), int(open("out.txt").read())))""")
    assert (notebook.value("[n for _, n in r]"), workers(notebook)) == (list(range(6)), 1)


def test_a_chats_system_message_is_no_program(notebook, marks):
    notebook.run("""%%gpu_map i in range(2) -o r
mark("begun"), until("begun", 2)
{"role": "system", "content": os.sep}""")
    assert notebook.value("r[1]") == {"role": "system", "content": "/"}


def test_an_error_of_a_second_run_tells_of_the_first(notebook, marks):
    cell = notebook.fail(f"""%%gpu_map i in range(4)
os.mkdir(f"run{{i}}"), mark("begun"), until("begun", 2)
if i == 0:
    {OUT_OF_MEMORY}""")
    assert cell.error == "FileExistsError" and "it had raised RuntimeError: CUDA out of" in cell.traceback


def test_an_item_that_lacks_memory_even_alone_fails(notebook, marks):
    grow(notebook, marks)
    notebook.run("card.processes[os.getpid()] = 2**20")
    cell = notebook.fail(f"%%gpu_map i in range(1)\nmark('tried')\n{OUT_OF_MEMORY}")
    assert cell.error == "RuntimeError" and "this notebook" in cell.traceback + cell.text
    assert (marks.count("tried"), workers(notebook)) == (2, 1)


@pytest.mark.parametrize(("error", "tries"), [("RuntimeError", 1), ("TimeoutError", 2)])
def test_an_items_own_failure_stays_one_and_the_pool_grows_on(notebook, marks, error, tries):
    notebook.run(f"""%%gpu_map i in range(9) -o r --keep-going
if i < 2:
    mark("begun"), until("begun", 2)
if i == 0:
    mark("tried")
    raise {error}("bad input")
if i > 6:
    until("tried", {tries}), mark("last"), until("last", 2)
elif i:
    time.sleep(0.2)""")
    assert (notebook.value("kinds(r)"), marks.count("tried")) == ({0: error}, tries)


def test_a_gpu_without_memory_figures_gets_as_many_workers_as_the_hosts_memory_holds(notebook, marks):
    notebook.run("import pynvml\npynvml.nvmlDeviceGetMemoryInfo = fake_nvml.refuse")
    notebook.run(inside.free_host_memory(2**29))
    assert counts_in_a_long_call(notebook) == {1}
    notebook.run(inside.free_host_memory(2**36))
    grow(notebook, marks)


def test_auto_grows_with_setup_steps_and_stays_as_it_is_for_gpu_all(notebook, marks):
    notebook.run("%gpu_pool --per-gpu auto")
    notebook.run("%%gpu_setup\nmodel = 'loaded'")
    assert workers(notebook) == 1
    grow(notebook, marks)
    notebook.run("%%gpu_all -o r\nshard = 1\nmodel, nbgpu.worker().count, nbgpu.worker().gpu")
    assert notebook.value("list(r)") == [("loaded", 4, 0)] * 4
    notebook.run(inside.end_added_workers_after(0))
    assert counts_in_a_long_call(notebook) == {4}


def test_a_new_worker_takes_no_item_until_it_has_what_the_first_one_had_to_import(notebook, marks):
    (notebook.folder / "slow_part.py").write_text("import os\nMODE = os.environ['SLOW_PART']")
    notebook.run("%gpu_pool --per-gpu auto")
    notebook.run(f"%%gpu_setup\n{inside.slow_hidden_imports('slow_part')}")
    notebook.run(f"import sys\nsys.path.append({str(notebook.folder)!r})\nos.environ['SLOW_PART'] = 'set'")
    body = """if nbgpu.worker().index == 0:
    __import__("slow_part"), time.sleep(0.1 * (i > 0))
else:
    assert sys.modules["slow_part"].MODE == "set"
    mark("joined")"""
    run_until(notebook, marks, body, "joined")


def test_a_call_on_every_worker_waits_while_a_map_makes_room_and_then_gets_them_all(notebook, marks):
    notebook.run("%gpu_pool --per-gpu auto")
    notebook.run(f"""%%gpu_map i in range(8) -o job --background
mark("running"), until("go")
if nbgpu.worker().count > 1:
    {OUT_OF_MEMORY}
i""")
    marks.wait("running", 4)
    cell = notebook.start("%%gpu_all -o r\nmark('met'), until('met', 4)\nnbgpu.worker().index")
    notebook.wait_for(lambda: cell.displays)
    marks.set("go")
    assert notebook.finish(cell).error is None
    assert notebook.value("list(job.result()), list(r)") == (list(range(8)), [0, 1, 2, 3])


def test_an_added_worker_that_cannot_start_does_not_cost_the_call(notebook, marks):
    notebook.run("%gpu_pool --per-gpu auto")
    notebook.run(f"%%gpu_setup\nif nbgpu.worker().index:\n    mark('refused')\n    {OUT_OF_MEMORY}")
    body = "time.sleep(0.1)\nif count('refused') and nbgpu.worker().count == 1: mark('back')"
    run_until(notebook, marks, body, "back")


def test_the_copies_of_resting_workers_do_not_keep_them_from_coming_back(notebook, marks):
    """The pool tries one worker, as the GPU seems full. All four hold their memory meanwhile."""
    notebook.run("""import threading
def hold():
    until("grown")
    card.processes[os.getpid()], card.load = 10 * 2**30, 100
threading.Thread(target=hold, daemon=True).start()""")
    body = """until("grown") if i == 0 else time.sleep(0.05)
if nbgpu.worker().count == 4:
    mark("back" if count("alone") else "grown")
elif i and count("grown"):
    mark("alone")"""
    notebook.run(f"%%gpu_map i in range(400) -o r\nif count('back'):\n    return\n{body}")
    assert marks.count("alone") and marks.count("back")
