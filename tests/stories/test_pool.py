"""`nbgpu.Pool` and the functions, as someone who knows `multiprocessing` uses them."""

import subprocess
import sys

import pytest

from tests.kernel import ROOT, is_running, wait_until


def test_the_methods_of_multiprocessing(notebook):
    notebook.run("pool = nbgpu.default_pool()\ndef power(a, b=2): return a ** b")
    assert notebook.value("list(pool.map(power, range(4), 2))") == [0, 1, 4, 9]
    assert notebook.value("list(pool.starmap(power, [(2, 3), [3, 2]]))") == [8, 9]
    assert notebook.value("pool.apply(power, (2,), {'b': 5})") == 32
    assert notebook.value("pool.apply_async(power, (3,)).get(60)") == 9
    assert notebook.value("list(pool.map_async(power, [5]).get())") == [25]
    assert notebook.value("list(pool.starmap_async(power, [(5, 3)]).get())") == [125]
    assert notebook.value("list(pool.imap(power, range(4)))") == [0, 1, 4, 9]
    assert notebook.value("sorted(pool.imap_unordered(power, range(4)))") == [0, 1, 4, 9]
    assert notebook.value("list(nbgpu.map(power, [2, 3, 4], [3, 2])), list(nbgpu.map(power, []))") == (
        [8, 9],
        [],
    )


def test_callbacks_have_run_when_get_returns(notebook):
    notebook.run("""
pool, seen = nbgpu.default_pool(), []
good = pool.apply_async(abs, (-2,), callback=seen.append); good.get()
bad = pool.map_async(lambda x: 1 / x, [0], error_callback=lambda e: seen.append(type(e).__name__)); bad.wait()
""")
    assert notebook.value("seen, good.successful(), bad.successful()") == (
        [2, "ZeroDivisionError"],
        True,
        False,
    )


def test_a_wait_that_times_out_leaves_the_call_running(notebook):
    notebook.run(
        "import time\ndef wait():\n    while not os.path.exists('go'): time.sleep(0.01)\n    return 1"
    )
    notebook.run("pending = nbgpu.default_pool().apply_async(wait)")
    assert notebook.fail("pending.get(0.01)").error == "TimeoutError"
    (notebook.folder / "go").touch()
    assert notebook.value("pending.get()") == 1


@pytest.mark.local
def test_close_and_join_finish_the_work_and_end_the_workers(notebook):
    before = set(notebook.descendants())
    notebook.run("""
pool, seen = nbgpu.Pool(1), []
for i in range(5): pool.apply_async(abs, (-i,), callback=seen.append)
stream = pool.imap(abs, range(-3, 0))
pool.close(); pool.join()
""")
    assert notebook.value("seen, list(stream)") == ([0, 1, 2, 3, 4], [3, 2, 1])
    assert "closed" in notebook.fail("pool.map(abs, [1])").message
    wait_until(lambda: not any(map(is_running, set(notebook.descendants()) - before)))


@pytest.mark.local
def test_pools_have_their_own_variables_and_initializers(notebook):
    notebook.run("""
def begin(word):
    global greeting
    greeting = word + os.environ.get("TAG", "")
with nbgpu.Pool(2, begin, ["a"], env={"TAG": "{worker}"}) as one, nbgpu.Pool(1, begin, ["b"]) as other:
    first = get_ipython().run_cell_magic("gpu_all", "--pool one", "greeting")
    second = other.map(lambda i: (greeting, nbgpu.worker().count), [0])
    status = repr(one.status())
""")
    assert notebook.value("list(first), list(second)") == (["a0", "a1"], [("b", 1)])
    assert "TAG" in notebook.value("status")


@pytest.mark.local
def test_a_dropped_pool_ends_its_workers(notebook):
    before = set(notebook.descendants())
    notebook.run("r = nbgpu.Pool(1).map(abs, [-1]); import gc; gc.collect()")
    wait_until(lambda: not any(map(is_running, set(notebook.descendants()) - before)))
    assert notebook.value("list(r)") == [1]


def test_calls_start_in_the_order_made_from_any_thread(notebook):
    notebook.run("""
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor(4) as threads:
    r = list(threads.map(lambda n: list(nbgpu.map(lambda i: i * n, range(20))), range(8)))
""")
    assert notebook.value("r") == [[i * n for i in range(20)] for n in range(8)]


def test_a_map_inside_an_item_runs_in_place(notebook):
    notebook.run("""%%gpu_map n in [2, 3] -o r
inner = nbgpu.map(lambda i: (os.getpid(), 6 // i), range(n), keep_going=True)
is_here = {pid for pid, _ in inner.completed.values()} == {os.getpid()}
is_here, list(inner.errors), sum(nbgpu.imap(abs, range(n)))""")
    assert notebook.value("list(r)") == [(True, [0], 1), (True, [0], 3)]


def test_worker_says_where_code_runs(notebook):
    notebook.run("%%gpu_all -o r\nnbgpu.worker().index, nbgpu.worker().count")
    assert notebook.value("list(r), nbgpu.worker()") == ([(0, 2), (1, 2)], None)


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        ("nbgpu.map(abs, [1], retry=1)", "Did you mean 'retries'"),
        ("nbgpu.map(abs, [1], timeout=0)", "seconds above 0"),
        ("nbgpu.map(abs, [1], to='gpu')", "'cpu' or 'cuda'"),
        ("nbgpu.map(abs, [1], resume=True)", ".retry()"),
        ("nbgpu.map([1], abs)", "the function to run"),
        ("nbgpu.map(abs)", "Give the items"),
        ("nbgpu.map(pow, [1], 2)", "functools.partial"),
        ("nbgpu.map(abs, [1], n_jobs=2)", "Choose the workers with %gpu_pool"),
        ("nbgpu.imap(abs, [1], checkpoint='x')", "Use nbgpu.map"),
        ("nbgpu.default_pool().map(pow, [1], [2])", "several iterables"),
        ("nbgpu.Pool(0)", "at least 1"),
        ("nbgpu.Pool(env={'CUDA_VISIBLE_DEVICES': '0'})", "gpus"),
        ("nbgpu.spawn(print, nprocs=0)", "at least 1"),
    ],
)
def test_a_wrong_argument_names_the_fix(notebook, call, advice):
    cell = notebook.fail(call)
    assert (cell.error, advice in cell.message) == ("OptionError", True)


def test_a_script_needs_no_guard_and_importing_nbgpu_imports_no_library(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        f"import sys; sys.path.insert(0, {str(ROOT)!r})\nimport nbgpu\n"
        "print(sorted({'torch', 'numpy', 'IPython', 'joblib'} & set(sys.modules)))\n"
        "K = 3\ndef f(i): return K * i\nprint(list(nbgpu.map(f, range(3))))\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True, timeout=200)
    assert done.stdout == "[]\n[0, 3, 6]\n"


def test_the_executor_refuses_a_chunksize_below_one(notebook):
    notebook.run("executor = nbgpu.default_pool().executor()")
    notebook.run("try: executor.map(abs, [-1], chunksize=-1)\nexcept ValueError as error: text = str(error)")
    assert notebook.value("text") == "chunksize must be at least 1, not -1."
    assert notebook.value("list(executor.map(abs, [-1, -2], chunksize=5, timeout=120))") == [1, 2]


def test_code_that_catches_a_pickling_error_catches_what_cannot_travel(notebook):
    notebook.run("""
import pickle, threading
try:
    nbgpu.default_pool().executor().submit(id, threading.Lock()).result()
except pickle.PicklingError as error:
    caught = error
""")
    assert notebook.value("type(caught) is nbgpu.TransferError")
