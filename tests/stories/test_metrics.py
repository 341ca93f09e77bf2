"""`nbgpu.log`, and the tables that `Results` make of a sweep."""

import pytest


def history(notebook, name="r"):
    return notebook.value(
        f"{name}.history().astype(object).where(lambda t: t.notna(), None).to_dict('split')"
    )


def rows(notebook, name="r"):
    table = history(notebook, name)
    return [table["columns"], *table["data"]]


def test_a_history_has_a_row_for_each_call_under_the_loops_targets(notebook):
    notebook.run("import numpy, torch")
    notebook.run("""%%gpu_map lr, (wd, name) in [(0.1, (0, "a")), (0.2, (1, "b"))] -o r
nbgpu.log(loss=torch.tensor([lr], dtype=torch.float64, requires_grad=True), acc=None)
nbgpu.log(step=10, acc=numpy.float32(0.5), loss=2)
nbgpu.log(loss=numpy.array(3))
1""")
    assert rows(notebook) == [
        ["lr", "wd", "name", "step", "loss", "acc"],
        *([0.1, 0, "a", *rest] for rest in ([0, 0.1, None], [10, 2, 0.5], [2, 3, None])),
        *([0.2, 1, "b", *rest] for rest in ([0, 0.2, None], [10, 2, 0.5], [2, 3, None])),
    ]


def test_a_function_has_the_column_item_and_a_dict_its_keys(notebook):
    notebook.run("r = nbgpu.map(lambda x: nbgpu.log(epoch=x), [3, 4])")
    assert rows(notebook) == [["item", "step", "epoch"], [3, 0, 3], [4, 0, 4]]
    assert notebook.value("r.history().dtypes.astype(str).tolist()") == ["int64"] * 3
    notebook.run("r = nbgpu.map(lambda c: nbgpu.log(lr=c['lr'] / 2), [{'lr': 1, 'step': 7}])")
    assert rows(notebook) == [["lr", "item.step", "step", "logged.lr"], [1, 7, 0, 0.5]]
    notebook.run("r = nbgpu.map(abs, [1])")
    assert rows(notebook) == [["item", "step"]]


def test_outside_an_item_log_does_nothing_and_there_is_no_item(notebook, forget):
    assert notebook.value("nbgpu.log(loss='anything'), nbgpu.item()") == (None, None)
    notebook.run("%%gpu_setup\nnbgpu.log(loss=1)\nin_setup = nbgpu.item()")
    notebook.run("%%gpu_all -o r\nnbgpu.log(loss=2)\n(in_setup, nbgpu.item())")
    assert notebook.value("list(r)") == [(None, None)] * 2
    assert rows(notebook) == [["item", "step", "loss"], [0, 0, 2], [1, 0, 2]]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("loss='low'", "`loss` is 'low'"),
        ("loss=numpy.ones(3)", "`loss` has the shape (3,)"),
        ("{'loss': 1}", "nbgpu.log(**metrics)"),
        ("step=float('nan')", "finite step"),
    ],
)
def test_what_is_no_number_is_named(notebook, arguments, words):
    cell = notebook.fail(f"import numpy\nnbgpu.map(lambda _: nbgpu.log({arguments}), [0])")
    assert cell.error == "OptionError" and words in cell.message


@pytest.mark.parametrize("ending", ["1 / 0", "os._exit(1)", "os.kill(os.getpid(), 9)", "time.sleep(99)"])
def test_what_an_item_logged_and_printed_survives_its_end(notebook, ending):
    notebook.run("import time")
    notebook.run(f"""%%gpu_map i in range(2) -o r --keep-going --timeout 2 -q
for n in range(3):
    nbgpu.log(n=n)
print("so far", i)
if i:
    {ending}
i""")
    assert rows(notebook)[1:] == [[i, n, n] for i in range(2) for n in range(3)]
    assert notebook.value("list(r.errors), r.logs") == ([1], ["so far 0\n", "so far 1\n"])


def test_no_entry_is_lost_or_doubled_among_quick_items_and_a_crash(notebook):
    notebook.run("""%%gpu_map i in range(300) -o r --keep-going
for n in range(30_000 if i in (200, 250) else 2):
    nbgpu.log(n=n)
if i == 250:
    os._exit(1)
i""")
    counts = notebook.value("r.history().groupby('i').step.agg(['size', 'nunique']).values.tolist()")
    assert counts == [[30_000 if i in (200, 250) else 2] * 2 for i in range(300)]


def test_metrics_arrive_while_the_item_runs_and_from_its_threads(notebook, marks):
    notebook.run("import threading")
    notebook.run("""%%gpu_map i in [0] -o job --background
threads = [threading.Thread(target=nbgpu.log, kwargs={"n": 1}) for _ in range(4)]
[(each.start(), each.join()) for each in threads]
until("seen")
i""")
    notebook.run("while len(job.results.history()) < 4: time.sleep(0.01)")
    marks.set("seen")
    assert notebook.value("job.result().history().step.tolist()") == [0, 1, 2, 3]


@pytest.mark.slow
def test_a_compiled_function_logs_and_nothing_warns(notebook):
    notebook.run("""import torch
@torch.compile(backend="eager")
def step(x):
    nbgpu.log(x=x * 2)
    return x + 1""")
    cell = notebook.run(
        "%%gpu_map i in [0] -o r\nfor n in range(12):\n    nbgpu.log(y=step(torch.tensor(n)))"
    )
    assert notebook.value("r.history().x.dropna().tolist()") == list(range(0, 24, 2))
    assert cell.stderr == ""


def test_attempts_are_told_apart(notebook):
    notebook.run("""%%gpu_map i in [5] -o r --retries 1
nbgpu.log(n=1)
print("attempt", nbgpu.item().attempt)
1 / nbgpu.item().attempt""")
    assert rows(notebook) == [["i", "attempt", "step", "n"], [5, 0, 0, 1], [5, 1, 0, 1]]
    assert notebook.value("r.logs") == ["attempt 0\nattempt 1\n"]


def test_a_whole_loop_logs_from_its_work_and_its_bookkeeping(notebook):
    cell = """%%gpu_map -o r
best, seen = 0, []
for cfg in [{"lr": 2}, {"lr": 1}]:
    score = float(os.getpid() > 0) * cfg["lr"]
    nbgpu.log(score=score)
    print("scored", cfg["lr"])
    best = max(best, score)
    nbgpu.log(best=best)
    seen.append((best, nbgpu.item().index))"""
    expected = [
        ["lr", "step", "score", "best"],
        [2, 0, 2, None],
        [2, 1, None, 2],
        [1, 0, 1, None],
        [1, 1, None, 2],
    ]
    for options in ("", " --resume", " --resume --checkpoint saved", " --checkpoint saved"):
        notebook.run(cell.replace("-o r", f"-o r{options}"))
        assert rows(notebook) == expected
        assert notebook.value("seen, r.logs") == ([(2, 0), (2, 1)], ["scored 2\n", "scored 1\n"])
    assert notebook.value("r.to_frame(targets=True).lr.tolist(), nbgpu.item()") == ([2, 1], None)


@pytest.mark.parametrize(
    "source", ["nbgpu.map(f, 'ab', checkpoint='saved')", "pickle.loads(pickle.dumps(r))"]
)
def test_metrics_and_text_are_stored(notebook, source):
    notebook.run("""import pickle
def f(name):
    nbgpu.log(step=0.5, loss=float("inf"), n=1)
    print("é", name, file=sys.stderr)
r = nbgpu.map(f, "ab", checkpoint="saved")""")
    cell = notebook.run(f"r = {source}")
    assert "é" not in cell.text
    assert notebook.value("r.logs, r.history().to_csv(index=False).split()") == (
        ["é a\n", "é b\n"],
        ["item,step,loss,n", "a,0.5,inf,1", "b,0.5,inf,1"],
    )


def test_results_that_are_made_anew_are_no_change_for_a_later_checkpoint(notebook):
    cell = """first = nbgpu.map(lambda i: nbgpu.log(noise=os.getpid()) or i * {}, range(2))
second = nbgpu.map(lambda i: (first[i], len(first.history())), range(2), checkpoint="saved")"""
    notebook.run(cell.format(2))
    again = notebook.run(cell.format(2))
    assert "reusing 2 of 2" in again.text and again.stderr == ""
    assert notebook.value("list(second)") == [(0, 2), (2, 2)]
    assert "is now nbgpu.Results[0, 3]" in notebook.fail(cell.format(3)).message


def test_results_with_metrics_open_with_torchs_safe_loader(notebook):
    notebook.run("import torch\ntorch.save(nbgpu.map(lambda i: nbgpu.log(x=0.5), [3]), 'r.pt')")
    notebook.run("r = torch.load('r.pt', weights_only=True)")
    assert rows(notebook) == [["item", "step", "x"], [3, 0, 0.5]]


def test_a_checkpoint_keeps_what_a_failed_item_logged_and_skips_a_torn_line(notebook):
    notebook.run("def f(i):\n    nbgpu.log(n=nbgpu.item().attempt)\n    return 1 / nbgpu.item().attempt")
    notebook.fail("nbgpu.map(f, [7], checkpoint='saved')")
    (file,) = notebook.folder.glob("saved/logs/*.jsonl")
    file.write_bytes(file.read_bytes() + b'\n{"attempt": 0, "entr')
    for _ in range(2):
        notebook.run("r = nbgpu.map(f, [7], checkpoint='saved')")
        assert rows(notebook) == [["item", "attempt", "step", "n"], [7, 0, 0, 0], [7, 1, 0, 1]]


def test_resume_moves_metrics_and_text_with_their_items(notebook):
    body = "\nnbgpu.log(x=x)\nprint(x)\nx"
    notebook.run("%%gpu_map x in [1, 2] -o r" + body)
    notebook.run("%%gpu_map x in [3, 1] -o r --resume" + body)
    assert notebook.value("r.logs, r.history().x.tolist()") == (["3\n", "1\n"], [3, 1])


def test_logs_have_what_the_cell_left_out(notebook):
    cell = notebook.run("""%%gpu_map lines in [20_000, 400_000, 0] -o r
import logging
print("\\n".join(map(str, range(lines)))) if lines else logging.warning("careful")
lines""")
    assert "left out" in cell.text
    assert notebook.value("r.logs[0].split() == list(map(str, range(20_000)))")
    head, size, tail = notebook.value("r.logs[1][:4], len(r.logs[1]), r.logs[1][-7:]")
    assert (head, tail) == ("0\n1\n", "399999\n") and 1_000_000 < size < 1_000_100
    assert notebook.value("'characters left out' in r.logs[1], 'careful' in r.logs[2]") == (True, True)


@pytest.mark.parametrize(
    ("heading", "value", "columns"),
    [
        (
            "lr, wd in [(1, 2)]",
            "{'lr': lr, 'wd': 0, 'loss': 3}",
            {"lr": 1, "wd": 2, "value.wd": 0, "loss": 3},
        ),
        ("cfg in [{'lr': 1, 'depth': 2}]", "5", {"lr": 1, "depth": 2, "value": 5}),
        ("_, (lr, *rest) in [(0, (1, 2, 3))]", "5", {"lr": 1, "rest": [2, 3], "value": 5}),
        ("i, cfg in enumerate([{'i': 4}])", "5", {"i": 0, "cfg.i": 4, "value": 5}),
        ("seconds in [1]", "5", {"item.seconds": 1, "value": 5}),
    ],
)
def test_a_frame_can_have_a_column_for_each_target(notebook, heading, value, columns):
    notebook.run(f"%%gpu_map {heading} -o r\n{value}")
    (row,) = notebook.value("r.to_frame(targets=True).to_dict('records')")
    assert list(row) == [*columns, "status", "worker", "seconds"] and row.items() >= columns.items()
    assert notebook.value("r.to_frame().columns[0]") == "item"


@pytest.mark.gpu
def test_a_cuda_tensor_is_logged_as_it_was_at_the_call_without_waiting(notebook):
    notebook.run(
        "import torch\ndtypes = torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.int8"
    )
    notebook.run("""%%gpu_map dtype in dtypes -o r
total = torch.full((1,), -4, dtype=dtype, device="cuda", requires_grad=dtype.is_floating_point)
with torch.inference_mode():
    nbgpu.log(total=total, flag=total < 0)
    total.data += 0
torch.cuda.synchronize()
torch.cuda._sleep(2_000_000_000)
for _ in range(3):
    total.data += 1
    nbgpu.log(total=total, plain=1)
torch.cuda.current_stream().query()""")
    assert notebook.value("list(r)") == [False] * 5
    assert notebook.value("r.history().total.tolist()") == [-4, -3, -2, -1] * 5


@pytest.mark.gpu
def test_cuda_metrics_survive_a_broken_context_and_leave_a_graph_alone(notebook):
    notebook.run("import torch")
    cell = notebook.run("""%%gpu_map i in range(2) -o r --keep-going
x = torch.ones(4, device="cuda")
for n in range(600):
    nbgpu.log(x=x.sum() * n)
if i:
    nbgpu.log(x=x[torch.tensor([9], device="cuda")])
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    nbgpu.log(x=x.sum())
    __import__("time").sleep(0.5)
graph.replay()
i""")
    assert notebook.value("list(r.errors), r.history().x.tolist()") == ([1], [4 * n for n in range(600)] * 2)
    assert "while a graph is captured" in cell.text
