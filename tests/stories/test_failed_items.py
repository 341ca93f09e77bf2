"""What a call does when an item raises, and the options that change it."""

import psutil
import pytest

from tests.stories.marks import worker_pids


def test_an_error_shows_at_once_starts_nothing_new_and_lets_running_items_finish(notebook, marks):
    cell = notebook.start("""%%gpu_map i in range(6) -o r
mark(i)
if i == 0:
    until(1)
    raise ValueError("bad", 0)
until("go")
i * 10""")
    notebook.wait_for(lambda: "item 0 (0) failed: ValueError" in cell.text)
    marks.set("go")
    assert (notebook.finish(cell).error, cell.message) == ("ValueError", "('bad', 0)")
    assert notebook.value("r.completed, kinds(r), r is nbgpu.last()") == ({1: 10}, {0: "ValueError"}, True)
    assert [marks.count(i) for i in range(6)] == [1, 1, 0, 0, 0, 0]


def test_the_lowest_index_is_raised_though_it_failed_last(notebook, marks):
    cell = notebook.start("""%%gpu_map i in range(2) -o r
mark(i), until(0)
if i == 0:
    until("go")
raise (KeyError, OSError)[i](i)""")
    notebook.wait_for(lambda: "item 1 (1) failed" in cell.text)
    marks.set("go")
    assert notebook.finish(cell).error == "KeyError"
    assert notebook.value("kinds(r)") == {0: "KeyError", 1: "OSError"}


def test_an_earlier_item_runs_though_its_worker_is_slow_to_begin(notebook, marks):
    for worker in map(psutil.Process, worker_pids(notebook)):  # Either may be given item 0.
        worker.suspend()
        try:
            cell = notebook.start("%%gpu_map i in range(2)\nraise (KeyError, OSError)[i](i)")
            notebook.wait_for(lambda cell=cell: "failed" in cell.text)
        finally:
            worker.resume()
        assert notebook.finish(cell).error == "KeyError"


def test_an_error_stops_the_batches_of_quick_items(notebook, marks):
    notebook.fail("%%gpu_map i in range(200_000) -o r\n1 / (i - 300)")
    assert notebook.value("kinds(r)") == {300: "ZeroDivisionError"}
    assert notebook.value("all(value == 1 / (i - 300) for i, value in r.completed.items())")
    assert 0 < notebook.value("len(r.completed)") < 199_999


def test_a_name_keeps_its_value_if_nothing_has_finished(notebook, marks):
    notebook.run("r = 'precious'")
    notebook.fail("%%gpu_map i in range(3) -o r\n1 / 0")
    assert notebook.value("r, 'ZeroDivisionError' in kinds(nbgpu.last()).values()") == ("precious", True)
    notebook.fail("%%gpu_map i in range(3) -o new\n1 / 0")
    assert notebook.value("new.completed, new is nbgpu.last()") == ({}, True)


def test_a_slot_without_a_value_says_why_and_is_neither_true_nor_false(notebook, marks):
    notebook.fail("%%gpu_map i in range(4) -o r\nmark('began'); until('began', 2)\nraise KeyError('lr')")
    assert notebook.value("[type(each) is nbgpu.Missing for each in r]") == [True] * 4
    assert notebook.value("r[0].reason, r[3].reason") == ("failed with KeyError: 'lr'", "not run")
    assert "KeyError: 'lr'" in notebook.fail("if r[0]: pass").message
    assert ".retry()" in notebook.fail("any(r[3:])").message


def test_keep_going_runs_everything_and_sums_up(notebook, marks):
    cell = notebook.run("%%gpu_map i in range(300) -o r --keep-going\nmark('ran')\n1 // (i % 100) or None")
    assert "3 of 300 items failed" in cell.text and "items 0, 100, 200: ZeroDivisionError" in cell.text
    assert notebook.value("list(r.errors), len(r.completed), r[1:3]") == ([0, 100, 200], 297, [1, None])
    assert marks.count("ran") == 300


def test_retries_are_counted_for_each_item(notebook, marks):
    cell = notebook.run("""%%gpu_map failures in range(4) -o r --retries 2 --keep-going
if (attempt := mark(failures)) <= failures:
    raise OSError(f"attempt {attempt}")
attempt""")
    assert notebook.value("r.completed, str(r.errors[3])") == ({0: 1, 1: 2, 2: 3}, "attempt 3")
    assert marks.count(3) == 3 and "attempt 1" not in cell.text


@pytest.mark.parametrize("fault", ["os._exit(1)", "time.sleep(600)"])
def test_a_retry_follows_a_crash_or_a_timeout_with_the_same_random_numbers(notebook, marks, fault):
    body = f"drawn = random.random()\nif i == 1 and mark(i) == 1:\n    {fault}\ndrawn"
    notebook.run("import random")
    notebook.run(f"%%gpu_map i in range(3) -o first --retries 1 --timeout 1 --seed 5\n{body}")
    notebook.run(f"%%gpu_map i in range(3) -o second --seed 5\n{body}")
    assert notebook.value("first == second, first.errors") == (True, {})


def test_an_item_that_awaited_its_retry_is_failed_when_the_call_stops(notebook, marks):
    cell = notebook.start("""%%gpu_map i in range(2) -o r --retries 1
if mark(i) == 2:
    time.sleep(600)
raise ValueError(i)""")
    marks.wait(0, 2), marks.wait(1, 2)
    notebook.interrupt()
    assert notebook.finish(cell).error == "KeyboardInterrupt"
    assert notebook.value("kinds(r)") == {0: "ValueError", 1: "ValueError"}


def test_retry_runs_only_what_lacks_with_todays_definitions(notebook, marks):
    notebook.run("def work(i): return 12 // i")
    notebook.run("%%gpu_map i in iter([3, 0, 4]) -o r --keep-going\nmark(i)\nwork(i)")
    notebook.run("def work(i): return 'mended'")
    assert notebook.value("r.retry() is r, list(r), r.errors") == (True, [4, "mended", 3], {})
    assert notebook.value("list(r.retry())") == [4, "mended", 3]
    assert [marks.count(i) for i in (3, 0, 4)] == [1, 2, 1]


def test_a_retry_that_fails_again_raises_and_another_function_can_finish(notebook, marks):
    notebook.fail("nbgpu.map(lambda a, b: a // b, [4, 6, 8], [0, 3, 0])")
    notebook.run("r = nbgpu.last()")
    assert notebook.fail("r.retry()").error == "ZeroDivisionError"
    assert notebook.value("list(r.retry(lambda a, b: a // (b or 1))), r.errors") == ([4, 2, 8], {})


def test_resume_goes_by_the_items_and_not_by_their_places(notebook, marks):
    notebook.run("%%gpu_map i in [1, 0, 2] -o r --keep-going\nmark(i)\n2 // i")
    notebook.run("%%gpu_map i in [2, 5, 0, 1] -o r --resume\nmark(i)\n'new'")
    assert notebook.value("list(r)") == [1, "new", "new", 2]
    assert [marks.count(i) for i in (0, 1, 2, 5)] == [2, 1, 1, 1]


def test_a_resume_that_fails_loses_nothing(notebook, marks):
    notebook.run("%%gpu_map i in range(3) -o r --keep-going\n2 // i")
    notebook.fail("%%gpu_map i in range(3) -o r --resume\nraise KeyError")
    assert notebook.value("r.completed, kinds(r)") == ({1: 2, 2: 1}, {0: "KeyError"})


def test_a_failed_future_leaves_the_others_alone(notebook):
    notebook.run("futures = [nbgpu.default_pool().submit(divmod, 6, i) for i in (2, 0, 3)]")
    outcomes = notebook.value(
        "[type(f.exception()).__name__ if f.exception() else f.result() for f in futures]"
    )
    assert outcomes == [(3, 0), "ZeroDivisionError", (2, 0)]


@pytest.mark.parametrize(
    "mischief",
    [
        "sys.stdout = None",
        "sys.stdout.close()",
        "sys.stderr = object()",
        "os.dup2(os.open(os.devnull, os.O_WRONLY), 1)",
        "os.close(1), os.close(2)",
        "os.environ.clear()",
        "sys.path.clear()",
        "sys.path = None",
        "signal.signal(signal.SIGINT, signal.SIG_DFL)",
        "signal.raise_signal(signal.SIGINT)",
        "globals().clear()",
    ],
)
def test_an_item_that_upsets_its_process_spoils_no_later_one(notebook, marks, mischief):
    notebook.run(f"%%gpu_map i in range(4) -o r\n{mischief}\n7")
    assert notebook.value("list(r)") == [7] * 4
    cell = notebook.run("%%gpu_map i in range(4) -o r\nprint('out'), print('err', file=sys.stderr)\ni")
    assert (cell.stdout.count("out"), cell.stderr.count("err")) == (4, 4)


def test_resume_says_how_much_it_did_not_run(notebook):
    notebook.run("%%gpu_map i in range(2) -o r\ni")
    cell = notebook.run("%%gpu_map i in range(3) -o r --resume\n-i")
    assert (notebook.value("r"), cell.text) == ([0, 1, -2], "nbgpu: reusing 2 of 3 results from `r`\n")


def test_the_parts_of_a_result_that_can_travel_stay_with_its_error(notebook):
    notebook.run("import threading, numpy as np")
    body = "{'scores': np.arange(3), 'trainer': (i, threading.Lock())}"
    assert "`.partial`" in notebook.fail(f"%%gpu_map i in [7] -o r\n{body}").message
    notebook.run("rest = r.errors[0].partial")
    assert notebook.value("rest['scores'].tolist(), rest['trainer']") == ([0, 1, 2], (7, None))
