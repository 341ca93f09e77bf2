"""What a call leaves on the page: where its panel is, how many outputs there are, and what is red."""

import re

import pytest

from tests.kernel import wait_until
from tests.stories import inside
from tests.stories.test_item_output import WAIT_FOR

SETUP = f"{WAIT_FOR}\nimport matplotlib.pyplot as plt\nfrom tqdm import tqdm"


def outputs(cell):
    """The cell's outputs as a front end has them now: a stream's name or a MIME bundle, and its text."""
    found, places = [], {}
    for message in cell.messages:
        kind, content = message["msg_type"], message["content"]
        if kind == "stream" and found and found[-1][0] == content["name"]:
            found[-1] = content["name"], found[-1][1] + content["text"]
        elif kind == "stream":
            found.append((content["name"], content["text"]))
        elif kind == "error":
            found.append(("error", content["ename"]))
        elif kind in ("display_data", "execute_result"):
            places[content.get("transient", {}).get("display_id")] = len(found)
            found.append((content["data"], content["data"]["text/plain"]))
        elif kind == "update_display_data":
            found[places[content["transient"]["display_id"]]] = content["data"], content["data"]["text/plain"]
    return found


def texts(cell):
    return [text for _, text in outputs(cell)]


def wait_for_panel(notebook, cell, words):
    notebook.wait_for(lambda: any(words in data["text/plain"] for data in cell.displays))
    return cell.displays[-1]


@pytest.mark.libraries
def test_the_panel_is_above_what_items_printed_before_it_came(notebook):
    notebook.run(SETUP)
    cell = notebook.start("""%%gpu_map i in range(200) -o r
print("item", i)
for _ in tqdm(range(3)):
    i < 199 or wait_for("go")
i""")
    wait_for_panel(notebook, cell, "199 of 200 items")
    (notebook.folder / "go").touch()
    (_, panel), (stream, text) = outputs(notebook.finish(cell))
    assert panel.startswith("Done in") and stream == "stdout"
    assert (text.count("] item "), text.count(" 3/3 ")) == (200, 200)


def test_the_panel_is_above_what_a_loops_bookkeeping_prints(notebook):
    notebook.run(f"{WAIT_FOR}\ndef work(i):\n    i and wait_for('go')\n    return i + 1")
    cell = notebook.start(
        "%%gpu_map\ntotal = 0\nfor i in range(2):\n    x = work(i)\n    total += x\n    print(total)"
    )
    wait_for_panel(notebook, cell, "1 of 2 items")
    (notebook.folder / "go").touch()
    panel, printed = texts(notebook.finish(cell))
    assert panel.startswith("Done in") and printed == "1\n3\n"


def test_many_quick_calls_that_print_leave_at_most_one_empty_place(notebook):
    cell = notebook.run(inside.QUICK_CALL + "for i in range(30): quick_call(i, 'hello\\n')")
    assert texts(cell) == ["", "".join(f"[item {i}] hello\n" for i in range(30))]


@pytest.mark.libraries
def test_figures_and_both_streams_leave_room_for_the_traceback(notebook):
    notebook.run(SETUP)
    cell = notebook.start("""%%gpu_map i in range(40)
print("out")
print("err", file=sys.stderr)
plt.figure(figsize=(1, 1))
plt.plot([0, i])
plt.show()
if i == 39:
    wait_for("go")
    raise ValueError("diverged")""")
    wait_for_panel(notebook, cell, "39 of 40 items")
    (notebook.folder / "go").touch()
    shown = outputs(notebook.finish(cell))
    assert len(shown) < 35 and shown[-1] == ("error", "ValueError")
    assert "First failure: item 39 (39): ValueError: diverged" in shown[0][1]
    bundles = [data for data, _ in shown if isinstance(data, dict)]
    assert sum(("image/png" in data) + data.get("text/html", "").count("<img") for data in bundles) == 40
    assert (cell.stdout.count("] out\n"), cell.stderr.count("] err\n")) == (40, 40)


def test_a_display_in_a_gallery_can_change_and_one_that_needs_its_renderer_stays_apart(notebook):
    cell = notebook.run("""%%gpu_map _ in [0] -o r
for i in range(20):
    display(i)
display("old", display_id=True).update("<new>")
display({"application/json": {"a": 1}, "text/plain": "json"}, raw=True)""")
    bundles = [data for data, _ in outputs(cell) if isinstance(data, dict)]
    [gallery] = [data for data in bundles if "[item 0] 19" in data["text/plain"]]
    assert gallery["text/plain"].endswith("[item 0] '<new>'") and "&lt;new&gt;" in gallery["text/html"]
    assert {"application/json": {"a": 1}, "text/plain": "json"} in bundles


def test_stderr_that_is_held_back_shows_in_the_panel_and_comes_while_the_item_runs(notebook):
    notebook.run(WAIT_FOR)
    cell = notebook.start("""%%gpu_map _ in [0] -o r
for i in range(20):
    display(i)
print("careful", file=sys.stderr)
wait_for("go")""")
    wait_for_panel(notebook, cell, "[item 0] careful")
    notebook.wait_for(lambda: cell.stderr == "[item 0] careful\n")
    (notebook.folder / "go").touch()
    notebook.finish(cell)


@pytest.mark.libraries
def test_the_panel_keeps_its_height_when_a_bar_goes(notebook):
    notebook.run(SETUP)
    cell = notebook.start("""%%gpu_map _ in [0] -o r
for _ in tqdm(range(1), leave=False):
    wait_for("bar")
wait_for("go")""")
    height = re.compile(r"height:(\d+)px;line-height")
    with_bar = wait_for_panel(notebook, cell, "0/1")
    (notebook.folder / "bar").touch()
    notebook.wait_for(lambda: "0/1" not in cell.displays[-1]["text/plain"])
    assert height.findall(cell.displays[-1]["text/html"]) == height.findall(with_bar["text/html"]) == ["18"]
    assert re.search(r"as of \d\d \w+ \d\d:\d\d:\d\d", with_bar["text/plain"])
    (notebook.folder / "go").touch()
    notebook.finish(cell)


def start_job(notebook, options=""):
    """Start a job whose item 0 fails, and whose other two hold both workers until the file `go` is there."""
    notebook.run(WAIT_FOR)
    cell = notebook.run(f"""%%gpu_map i in range(3) --background --keep-going -o job {options}
1 / i
open(f"began{{i}}", "w").close()
wait_for("go")
i""")
    wait_until(lambda: len(list(notebook.folder.glob("began*"))) == 2)
    return cell


@pytest.mark.parametrize(
    ("code", "options"),
    [("job", ""), ("display(job)", "-q"), ("r = job.result()", ""), ("r = await job", "")],
)
def test_showing_or_waiting_for_a_job_draws_it_live_under_that_cell(notebook, code, options):
    start_job(notebook, options)
    cell = notebook.start(code)
    assert "0 of 3 items, 1 failed" in wait_for_panel(notebook, cell, "First failure: item 0")["text/plain"]
    (notebook.folder / "go").touch()
    wait_for_panel(notebook, cell, "Ended after")
    assert len(outputs(notebook.finish(cell))) == 1


def test_a_job_that_has_ended_shows_its_summary(notebook):
    start_job(notebook)
    (notebook.folder / "go").touch()
    notebook.run("r = job.result()")
    [summary] = texts(notebook.run("job"))
    assert summary.startswith("Ended after") and "3 items: 2 done, 1 failed" in summary
    assert texts(notebook.run("job")) == [summary] and outputs(notebook.run("r = job.result()")) == []
    assert notebook.value("repr(job)") == "<nbgpu.Job failed: 2 of 3 finished>"


def test_a_job_that_is_its_own_cells_value_has_one_panel(notebook):
    notebook.run(WAIT_FOR)
    cell = notebook.run("%%gpu_map i in range(2) --background\nwait_for('go')")
    (notebook.folder / "go").touch()
    wait_for_panel(notebook, cell, "Done in")
    assert len(outputs(cell)) == 1


@pytest.mark.parametrize(
    "code",
    [
        "%%gpu_map i in range(2)\ni",
        "%%gpu_map i in range(2) --background -o second\ni",
        "%%gpu_all\n1",
        "%%gpu_setup\npass",
        "list(nbgpu.imap(abs, range(2)))",
        "nbgpu.default_pool().apply(abs, (1,))",
        "nbgpu.default_pool().submit(abs, 1).result()",
    ],
)
def test_a_call_behind_a_job_says_what_it_waits_for(notebook, code):
    [number] = [content["execution_count"] for content in start_job(notebook).contents("execute_input")]
    cell = notebook.start(code)
    words = f"aiting for the background job of cell [{number}] (1 of 3 items ended)"
    notebook.wait_for(lambda: words in "".join(texts(cell)))
    (notebook.folder / "go").touch()
    assert notebook.finish(cell).error is None


TRAIN = """
def train(lr):
    for step in range(3):
        nbgpu.log(loss=lr / (step + 1))
    return {"score": lr}
"""


@pytest.mark.parametrize(
    "code",
    [
        "%%gpu_map lr in [0.1, 0.2]\ntrain(lr)",
        "%%gpu_map lr in [0.1, 0.2] -o r\ntrain(lr)",
        "nbgpu.map(train, [0.1, 0.2])",
    ],
)
def test_a_quick_sweep_ends_with_its_curves_and_one_table(notebook, code):
    notebook.run(TRAIN)
    shown = texts(notebook.run(code))
    assert shown[0].startswith("Done in") and "loss" in shown[0]
    assert "".join(shown).count("2 results") == 1


def test_a_cell_that_hides_its_values_has_no_table_in_its_panel(notebook):
    notebook.run(TRAIN)
    [panel] = texts(notebook.run("%%gpu_map lr in [0.1, 0.2]\ntrain(lr);"))
    assert "lr=0.1" in panel and "score" not in panel


def test_the_timeline_counts_a_retried_item_once(notebook):
    notebook.run(WAIT_FOR)
    cell = notebook.start("""%%gpu_map _ in [0] --retries 2 -o r
wait_for("go")
1 / (nbgpu.item().attempt == 2)""")
    wait_for_panel(notebook, cell, "0 of 1 item")
    (notebook.folder / "go").touch()
    [summary] = texts(notebook.finish(cell))
    assert sum(map(int, re.findall(r"(\d+) +\d+%", summary))) == 1 and "r retried" in summary
