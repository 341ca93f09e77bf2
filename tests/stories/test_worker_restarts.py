"""How workers start, and start again."""

from tests.kernel import is_running, wait_until
from tests.stories import inside
from tests.stories.marks import Marks, worker_pids


def test_a_start_up_variable_restarts_the_workers_once_and_loses_no_work(new_notebook):
    notebook = new_notebook(NBGPU_START="spawn", OMP_NUM_THREADS=None)
    marks = Marks(notebook)
    notebook.run("%gpu_pool -n 2 --gpus none")
    notebook.run("%%gpu_setup\nthreads = os.environ['OMP_NUM_THREADS']")
    before, old_family = worker_pids(notebook), notebook.descendants()

    notebook.run("os.environ['COLOUR'] = 'red'")
    assert "restart" not in notebook.run("%%gpu_map i in range(2) -o r\nos.environ['COLOUR']").text
    assert (notebook.value("list(r)"), worker_pids(notebook)) == (["red"] * 2, before)

    notebook.run("%%gpu_map i in range(3) -o job --background\nuntil('go')\ni")
    notebook.run("os.environ['OMP_NUM_THREADS'] = '77'")
    cell = "%%gpu_map i in range(2) -o r\nthreads"
    assert notebook.run(cell).text.count("OMP_NUM_THREADS has changed, so the workers restart") == 1
    assert notebook.value("list(r)") == ["77"] * 2
    assert "restart" not in notebook.run(cell).text
    marks.set("go")
    assert notebook.value("list(job.result())") == [0, 1, 2]
    wait_until(lambda: not any(map(is_running, old_family)))

    notebook.run("del os.environ['OMP_NUM_THREADS']")
    assert "OMP_NUM_THREADS has changed" in notebook.run(cell).text
    assert "77" not in notebook.value("list(r)")


def test_a_restart_or_a_stop_ends_the_running_calls_with_an_error(new_notebook):
    notebook = new_notebook(NBGPU_START="spawn")
    marks = Marks(notebook)
    notebook.run("%gpu_pool -n 1 --gpus none")
    for action, word in [("restart", "restarted"), ("stop", "stopped")]:
        notebook.run(
            f"%%gpu_map i in range(3) -o job --background\n(mark('{action}'), spin()) if i else 'kept'"
        )
        marks.wait(action)
        notebook.run(f"%gpu_pool {action}")
        assert f"The pool was {word}" in notebook.fail("job.result()").message
        assert notebook.value("job.results.completed, job.results.errors") == ({0: "kept"}, {})
    assert notebook.descendants() == []


def test_spawned_workers_import_torch_only_when_asked_and_survive_faults(new_notebook):
    notebook = new_notebook(NBGPU_START="spawn")
    Marks(notebook)
    notebook.run("%gpu_pool -n 1 --gpus none")
    notebook.run("""%%gpu_map i in range(3) -o r --keep-going --timeout 1
[lambda: os._exit(1), spin, lambda: "torch" in sys.modules][i]()""")
    assert notebook.value("kinds(r), r.completed") == ({0: "WorkerDied", 1: "ItemTimeout"}, {2: False})
    notebook.run("%gpu_pool stop\nos.environ['NBGPU_START'] = 'fork'")
    assert "Set it to 'spawn', or unset it" in notebook.fail("nbgpu.map(abs, [1])").message


def test_a_pool_outlives_the_thread_that_started_it(notebook):
    notebook.run("""
import threading
def start():
    global pool, first
    pool = nbgpu.Pool(1, gpus=[], env={"OWN": "1"})
    first = pool.apply(os.getpid)
thread = threading.Thread(target=start)
thread.start(), thread.join()""")
    assert notebook.value("pool.apply(os.getpid) == first, pool.terminate()") == (True, None)


def test_a_fault_in_the_engine_ends_the_call_and_the_next_one_starts_afresh(notebook):
    notebook.run("pool = nbgpu.Pool(1, gpus=[], env={'OWN': '1'})")
    notebook.run("job = pool.map(__import__('time').sleep, [600], background=True)")
    notebook.run(inside.FAULT_IN_THE_ENGINE_OF_POOL)
    assert "The pool has stopped because of ZeroDivisionError" in notebook.fail("job.result()").message
    assert notebook.value("list(pool.map(abs, [-1])), pool.terminate()") == ([1], None)
