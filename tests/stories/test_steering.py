"""Cancelling one item, draining a job, running chosen items again, and an item's own folder."""

from pathlib import Path

import pytest

from tests.kernel import wait_until

HELD = """%%gpu_map i in range(5) -o job --background {options}
mark(i)
until("go")
i * 10"""


def statuses(notebook, name="job.result()"):
    return notebook.value(f"{name}.to_frame().status.tolist()")


@pytest.mark.parametrize("options", ["", "--retries 2", "--isolate", "--checkpoint saved"])
def test_a_running_and_a_waiting_item_are_cancelled_alone(notebook, marks, options):
    notebook.run(HELD.format(options=options))
    marks.wait(0), marks.wait(1)
    assert notebook.value("job.cancel(-2), job.cancel(0), job.cancel(0)") == (True, True, False)
    marks.wait(2)
    marks.set("go")
    assert statuses(notebook) == ["cancelled", "done", "done", "cancelled", "done"]
    assert [marks.count(i) for i in range(5)] == [1, 1, 1, 0, 1]
    assert "3 of 5 items, 2 cancelled" in notebook.run("job").displays[0]["text/plain"]
    assert notebook.value("job.results.errors, job.results[0].reason, job.cancel(1)") == (
        {},
        "cancelled",
        False,
    )
    assert notebook.value("list(job.results.retry())") == [0, 10, 20, 30, 40]


def test_a_cancelled_item_has_time_to_save_its_work(notebook, marks):
    notebook.run("""%%gpu_map i in [0] -o job --background
try:
    mark("begun"), until("never")
except KeyboardInterrupt:
    until("go")
    (nbgpu.item().dir / "model").write_text("saved")
    raise
i""")
    marks.wait("begun")
    assert notebook.value("job.cancel(0), job.done()") == (True, False)
    marks.set("go")
    assert statuses(notebook) == ["cancelled"]
    assert [file.read_text() for file in notebook.folder.glob("nbgpu-items/*/0/model")] == ["saved"]


@pytest.mark.parametrize("stuck", ["until('never')", "spin()"])
def test_an_item_among_quick_ones_is_cancelled_and_all_others_run_once(notebook, marks, stuck):
    notebook.run(f"""%%gpu_map i in range(400) -o job --background
mark(i)
if i == 300:
    {stuck}
i""")
    marks.wait(300)
    assert notebook.value("job.cancel(300), list(job.result().completed)") == (
        True,
        [*range(300), *range(301, 400)],
    )
    assert {marks.count(i) for i in range(400)} == {1}


def test_a_drained_job_finishes_what_runs_and_raises_nothing(notebook, marks):
    notebook.run(HELD.format(options=""))
    marks.wait(0), marks.wait(1)
    assert notebook.value("job.drain(), job.done()") == (True, False)
    assert notebook.value("job.cancel(4)")  # Once that is answered, the pool has heard of the drain.
    marks.set("go")
    assert statuses(notebook) == ["done", "done", "not run", "not run", "cancelled"]
    assert notebook.value("job.drain(), repr(job)") == (False, "<nbgpu.Job drained: 2 of 5 finished>")


@pytest.mark.parametrize("wrong", ["job.cancel(2)", "job.cancel('a')", "job.result().retry(only=[0, 1.5])"])
def test_a_wrong_index_is_named(notebook, wrong):
    cell = notebook.fail(f"job = nbgpu.map(abs, [1, 2], background=True)\n{wrong}")
    assert cell.error == "OptionError" and "0 to 1" in cell.message
    assert notebook.value("list(job.result())") == [1, 2]


@pytest.mark.parametrize("options", ["", "--checkpoint saved"])
def test_chosen_items_run_again_and_the_others_are_marked_as_older(notebook, marks, options):
    notebook.run("def f(i): return 1 / i")
    cell = f"%%gpu_map i in range(4) -o r --keep-going {options}\nmark(i)\n(f(i), nbgpu.item().attempt)"
    notebook.run(cell)
    notebook.run("# the same\n\ndef f(i):\n    return 1 / i\nr.retry(only=[2])")
    assert "older code" not in notebook.run("r").displays[-1]["text/plain"]
    notebook.run("def f(i): return -i\nr.retry(only=[1, 3])")
    assert notebook.value("r.completed, list(r.errors)") == ({1: (-1, 1), 2: (0.5, 1), 3: (-3, 1)}, [0])
    assert [marks.count(i) for i in range(4)] == [1, 2, 2, 2]
    if options:
        notebook.run("del r"), notebook.run(cell.replace("-o r", "-o r --resume"))
        assert notebook.value("list(r)") == [(0, 0), (-1, 1), (0.5, 1), (-3, 1)]
    table = notebook.run("r").displays[-1]["text/plain"]
    assert "older code" in table and [line.split()[0] for line in table.splitlines()[1:5] if "*" in line] == [
        "*2"
    ]


def test_an_item_keeps_its_value_if_it_fails_when_run_again(notebook):
    notebook.run("r = nbgpu.map(abs, [1, 2])")
    cell = notebook.fail("r.retry(lambda x: nbgpu.log(loss=99) or 1 / 0, only=[1])")
    assert "loss" not in notebook.run("r").displays[-1]["text/plain"]
    assert cell.error == "ZeroDivisionError" and "item 1 keeps the value" in cell.text
    assert notebook.value("list(r), r.errors") == ([1, 2], {})


LOOP = """%%gpu_map -o r {options}
{start}
for i in range(3):
    score = f(i)
    scores.append(score)"""


@pytest.mark.parametrize("options", ["", "--checkpoint saved"])
def test_a_pass_of_a_whole_loop_runs_again(notebook, marks, options):
    notebook.run("def f(i): return (mark(i), nbgpu.item().attempt)")
    notebook.run(LOOP.format(options=options, start="scores = []"))
    assert notebook.value("r.retry(only=[1]) is r")
    assert notebook.value("scores, score") == ([(1, 0), (2, 1), (1, 0)], (1, 0))
    notebook.run("r.retry(only=[1, 2])")
    assert notebook.value("scores") == [(1, 0), (3, 2), (2, 1)]


def test_a_pass_is_not_added_twice_to_what_the_cell_does_not_set_anew(notebook, marks):
    notebook.run("scores = []\ndef f(i): return mark(i)")
    notebook.run(LOOP.format(options="", start=""))
    assert "`scores` has its part already" in notebook.fail("r.retry(only=[1])").message
    assert notebook.value("scores") == [1, 1, 1]
    notebook.run("scores = []\nr.retry(only=[1])")
    assert notebook.value("scores") == [1, 2, 1]


def test_an_items_folder_is_its_own_and_follows_it(notebook):
    notebook.run("nbgpu.map(lambda x: nbgpu.item().index, 'ab')")
    assert not (notebook.folder / "nbgpu-items").exists()
    body = """
item = nbgpu.item()
with open(item.dir / "notes", "a") as file:
    file.write(f"{name}{item.index}{item.attempt} ")
assert item.attempt > 2
item.dir"""
    notebook.run("%%gpu_map name in 'ab' -o r --retries 1 --keep-going" + body)
    notebook.run("os.mkdir('other'); os.chdir('other')")
    notebook.run("%%gpu_map name in 'ba' -o r --resume --keep-going" + body)
    notes = [Path(each, "notes").read_text() for each in notebook.value("list(map(str, r.retry()))")]
    assert notes == ["b10 b11 b02 b03 ", "a00 a01 a12 a13 "]


@pytest.mark.parametrize(
    "cell",
    ["%%gpu_map i in [7] --checkpoint saved\n{}", "%%gpu_map --checkpoint saved\nfor i in [7]:\n    {}"],
)
def test_a_checkpoint_keeps_the_folder_when_the_kernel_is_killed(light_notebook, cell):
    setup = """import nbgpu, time
%gpu_pool -n 1
def train():
    item = nbgpu.item()
    print("found", item.attempt, [file.name for file in item.dir.iterdir()])
    (item.dir / "weights").touch()
    time.sleep(0 if item.attempt else 999)"""
    first = light_notebook()
    first.run(setup)
    first.start(cell.format("train()"))
    wait_until(
        lambda: list(first.folder.glob("saved/**/*.jsonl")) and list(first.folder.glob("saved/**/weights"))
    )
    first.process.kill()
    second = light_notebook()
    second.run(setup)
    assert "found 1 ['weights']" in second.run(cell.format("train()")).stdout


def test_a_folder_that_cannot_be_made_is_explained(notebook):
    (notebook.folder / "nbgpu-items").touch()
    cell = notebook.fail("nbgpu.map(lambda _: nbgpu.item().dir, [0])")
    assert cell.error == "Error" and "--checkpoint" in cell.message
