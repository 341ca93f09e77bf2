"""Jobs, futures and the joblib back end."""

import sys

import pytest

from tests.kernel import wait_until

GATE = """
import time
def gated(i):
    open(f"began{i}", "w").close()
    while i and not os.path.exists("go"): time.sleep(0.01)
    return i * 2
"""


def test_a_job_runs_while_other_cells_do(notebook):
    notebook.run(GATE)
    notebook.run("%%gpu_map i in range(3) -o job --background\ngated(i)")
    assert notebook.value("job.done()") is False
    assert notebook.fail("job.result(0.01)").error == "TimeoutError"
    (notebook.folder / "go").touch()
    notebook.run("r = await job")
    assert notebook.value("list(r), job.done(), job.result() is r, job.cancel()") == (
        [0, 2, 4],
        True,
        True,
        False,
    )


def test_a_cancelled_job_keeps_what_had_finished(notebook):
    notebook.run(GATE + "job = nbgpu.map(gated, range(9), background=True)")
    wait_until((notebook.folder / "began2").exists)
    assert notebook.value("job.cancel(), job.done(), job.results.completed") == (True, True, {0: 0})
    assert notebook.fail("job.result()").error == "CancelledError"
    (notebook.folder / "go").touch()
    assert notebook.value("list(job.results.retry())") == list(range(0, 18, 2))


def test_a_jobs_failure_is_raised_by_result(notebook):
    notebook.run("job = nbgpu.map(lambda i: 1 / i, [1, 0], background=True)")
    assert notebook.fail("job.result()").error == "ZeroDivisionError"


def test_a_future_fails_alone(notebook):
    notebook.run("""
from concurrent.futures import as_completed
with nbgpu.default_pool().executor() as executor:
    divide = lambda a, by: os._exit(1) if by == 2 else a // by
    futures = [executor.submit(divide, 12, by=by) for by in range(5)]
    count = len(list(as_completed(futures)))
    mapped = list(executor.map(pow, [2, 3], [2, 2]))
outcomes = [type(f.exception()).__name__ if f.exception() else f.result() for f in futures]
""")
    assert notebook.value("count, mapped, outcomes") == (
        5,
        [4, 9],
        ["ZeroDivisionError", 12, "WorkerDied", 4, 3],
    )


def test_a_future_goes_by_its_arguments_and_its_worker(notebook):
    cell = notebook.fail("nbgpu.default_pool().submit(lambda n: print('hi') or 1 / n, 0).result()")
    notebook.wait_for(lambda: "a call with (0,) failed: ZeroDivisionError" in cell.text)
    assert "[worker " in cell.stdout and "item 0" not in cell.text + cell.traceback


def test_only_a_future_that_waits_can_be_cancelled(notebook):
    notebook.run(GATE + "futures = [nbgpu.default_pool().submit(gated, i) for i in (1, 2, 3)]")
    wait_until(lambda: (notebook.folder / "began1").exists() and (notebook.folder / "began2").exists())
    assert notebook.value("futures[0].running(), [f.cancel() for f in futures]") == (
        True,
        [False, False, True],
    )
    (notebook.folder / "go").touch()
    notebook.run("from concurrent.futures import wait; wait(futures)")
    assert notebook.value("futures[1].result()") == 4
    assert not (notebook.folder / "began3").exists()


def test_a_future_has_its_arguments_as_they_were(notebook):
    notebook.run(
        "data, pool = [], nbgpu.default_pool()\n"
        "futures = [data.append(i) or pool.submit(len, data) for i in range(20)]"
    )
    assert notebook.value("[f.result() for f in futures]") == list(range(1, 21))


def test_asyncio_runs_in_the_executor(notebook):
    notebook.run("""
import asyncio
executor, loop = nbgpu.default_pool().executor(), asyncio.get_running_loop()
r = await asyncio.gather(*(loop.run_in_executor(executor, pow, 2, n) for n in range(4)))
""")
    assert notebook.value("r") == [1, 2, 4, 8]


@pytest.mark.libraries
def test_grid_search_gives_the_serial_scores(notebook):
    notebook.run("""
import joblib
from sklearn.datasets import load_iris
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC
class OnlyInWorkers(SVC):
    def fit(self, X, y):
        assert nbgpu.worker() is not None
        return super().fit(X, y)
def scores(model):
    search = GridSearchCV(model, {"C": [0.01, 0.1, 1]}, refit=False, error_score="raise")
    return search.fit(*load_iris(return_X_y=True)).cv_results_["mean_test_score"].tolist()
with joblib.parallel_config(backend="nbgpu"):
    parallel = scores(OnlyInWorkers())
""")
    assert notebook.value("parallel") == notebook.value("scores(SVC())")


def test_joblib_raises_an_items_error_and_runs_in_place_in_a_worker(notebook):
    notebook.run("""
from joblib import Parallel, delayed, parallel_config
def run(function, count):
    with parallel_config(backend="nbgpu"):
        return Parallel()(delayed(function)(i) for i in range(count))
""")
    assert notebook.fail("run(lambda i: 1 / (i - 30), 99)").error == "ZeroDivisionError"
    assert notebook.value("run(lambda i: i, 500)") == list(range(500))
    assert notebook.value("run(lambda i: run(lambda j: os.getpid(), 2) == [os.getpid()] * 2, 2)") == [
        True,
        True,
    ]


@pytest.mark.libraries
def test_an_optuna_ask_and_tell_loop(notebook):
    pytest.importorskip("optuna")
    notebook.run("""
import optuna
from concurrent.futures import FIRST_COMPLETED, wait
study, running = optuna.create_study(), {}
while len(study.trials) < 12 or running:
    while len(running) < 2 and len(study.trials) < 12:
        trial = study.ask()
        running[nbgpu.default_pool().submit(lambda x: (x - 2) ** 2, trial.suggest_float("x", -5, 5))] = trial
    for future in wait(running, return_when=FIRST_COMPLETED).done:
        study.tell(running.pop(future), future.result())
""")
    assert notebook.value("[t.value == (t.params['x'] - 2) ** 2 for t in study.trials]") == [True] * 12


@pytest.mark.parametrize(
    "callback",
    ["sys.exit()", "mark(pool.submit(abs, -1).result())", "mark(pool.apply_async(abs, [-1]).get())"],
)
def test_a_callback_that_exits_or_waits_holds_up_no_later_future(notebook, marks, callback):
    notebook.run(
        f"pool = nbgpu.default_pool()\npool.apply_async(abs, [1], callback=lambda _: {callback}).wait()"
    )
    assert notebook.value("pool.submit(abs, -2).result()") == 2
    assert marks.count(1) == ("mark" in callback)


def test_a_callback_that_hangs_holds_up_later_futures_only_for_a_while(notebook, marks):
    notebook.run("pool = nbgpu.default_pool()")
    notebook.run("first = pool.apply_async(abs, [1], callback=lambda _: (mark('called'), until('go')))")
    marks.wait("called")
    assert notebook.value("pool.submit(abs, -2).result(), first.ready()") == (2, False)
    marks.set("go")
    assert notebook.value("first.get()") == 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.parametrize(
    ("make", "wait"),
    [
        ("nbgpu.imap(until, ['go'])", "list(x)"),
        ("nbgpu.map(until, ['go'], background=True)", "x.result()"),
        ("nbgpu.default_pool().submit(until, 'go')", "x.result()"),
        ("nbgpu.default_pool().apply_async(until, ['go'])", "x.get()"),
    ],
)
def test_a_fork_is_told_that_it_cannot_wait_for_the_notebooks_call(notebook, marks, make, wait):
    notebook.run(f"""
x = {make}
if not (child := os.fork()):
    try:
        {wait}
    except nbgpu.Error as error:
        mark("a fork cannot wait" in str(error))
    finally:
        os._exit(0)
os.waitpid(child, 0), mark("go"), {wait}""")
    assert marks.count(True) == 1


def test_a_cell_that_is_run_again_tells_of_its_first_job(notebook, marks):
    cell = "%%gpu_map i in range(2) -o job --background\nuntil('go')"
    first, second = notebook.run(cell), notebook.run(cell)
    marks.set("go")
    notebook.run("job.result()")
    assert ["that `job` held is still running" in each.text for each in (first, second)] == [False, True]


def test_all_of_joblibs_tasks_get_the_callers_settings(notebook):
    notebook.run("""
import joblib, torch
tasks = range(12)
with torch.no_grad(), joblib.parallel_config(backend="nbgpu"):
    r = joblib.Parallel(batch_size=1)(joblib.delayed(lambda: torch.is_grad_enabled())() for _ in tasks)""")
    assert notebook.value("r") == [False] * 12
