"""Every kind of output, from real workers to the cell of a real kernel."""

import base64
import re
import sys

import pytest

WAIT_FOR = """
import time

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""


def lines(text):
    return sorted(text.splitlines())


def on_screen(cell):
    """The cell's displays as a front end has them now, without the panel."""
    shown = {}
    for content in cell.contents("display_data", "update_display_data"):
        shown[content["transient"]["display_id"]] = content["data"]
    panel = re.compile(r'<div class="tex2jax_ignore|\Z')
    return [data for data in shown.values() if not panel.match(data.get("text/html", "none"))]


def test_prints_are_labelled_and_keep_their_stream(notebook):
    cell = notebook.run("%%gpu_map i in range(2) -o r\nprint('out', i)\nprint('é', end='', file=sys.stderr)")
    assert lines(cell.stdout) == ["[item 0] out 0", "[item 1] out 1"]
    assert lines(cell.stderr) == ["[item 0] é", "[item 1] é"]


def test_quick_items_each_have_their_own_label(notebook):
    cell = notebook.run("%%gpu_map i in range(500) -o r\nprint(i)")
    assert lines(cell.stdout) == sorted(f"[item {i}] {i}" for i in range(500))


def test_a_print_shows_while_its_item_runs(notebook):
    notebook.run(WAIT_FOR)
    cell = notebook.start("%%gpu_map _ in [0] -o r\nprint('early')\nwait_for('go')")
    notebook.wait_for(lambda: "[item 0] early" in cell.stdout)
    (notebook.folder / "go").touch()
    assert notebook.finish(cell).error is None


def test_logging_and_warnings(notebook):
    cell = notebook.run("""%%gpu_map _ in [0] -o r
import logging
logging.getLogger("trainer").error("diverged")
warnings.warn("too few rows")""")
    assert re.search(r"^\[item 0\] .*diverged$", cell.stderr, re.M)
    assert re.search(r"^\[item 0\] .*UserWarning: too few rows$", cell.stderr, re.M)


def test_the_notebooks_logging_level_and_format_hold(light_notebook):
    notebook = light_notebook()
    notebook.run("%gpu_pool -n 1")
    notebook.run("""import logging
logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
log = logging.getLogger("trainer")""")
    cell = notebook.run("%%gpu_map _ in [0] -o r\nlog.info('a')\nlog.debug('b')\nlogging.info('c')")
    assert cell.stderr == "[item 0] INFO a\n[item 0] INFO c\n"


def test_a_warning_that_the_notebook_ignores_is_not_shown(notebook):
    cell = notebook.run("""
with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "known")
    r = nbgpu.map(warnings.warn, ["known trouble", "new trouble"])""")
    assert "new trouble" in cell.stderr and "known trouble" not in cell.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="uses the POSIX C library")
def test_output_of_c_code(notebook):
    cell = notebook.run("""%%gpu_map i in range(2) -o r
import ctypes
ctypes.CDLL(None).printf(b"from C %d", i)
os.write(2, b"raw \\xff\\n")""")
    assert lines(cell.stdout) == ["[item 0] from C 0", "[item 1] from C 1"]
    assert lines(cell.stderr) == ["[item 0] raw \ufffd", "[item 1] raw \ufffd"]


def test_shell_commands_and_line_magics(notebook):
    cell = notebook.run("%%gpu_map word in ['hello'] -o r\n!echo {word}\n%time n = len(word)\nn")
    assert "[item 0] hello\n" in cell.stdout and "[item 0] Wall time" in cell.stdout
    assert notebook.value("list(r)") == [5]


def test_displays_and_images_come_in_order_with_prints(notebook):
    cell = notebook.run("""%%gpu_map _ in [0] -o r
from IPython.display import HTML
from PIL import Image
print("before")
display(HTML("<i>hi</i>"))
print("between")
display(Image.new("RGB", (4, 4)))""")
    html, image = on_screen(cell)
    assert html["text/html"] == "<i>hi</i>"
    assert base64.b64decode(image["image/png"]).startswith(b"\x89PNG")
    assert cell.stdout == "[item 0] before\n[item 0]\n[item 0] between\n[item 0]\n"


def test_items_update_and_clear_only_their_own_displays(notebook):
    cell = notebook.run("""%%gpu_map i in range(2) -o r
from IPython.display import clear_output
for step in range(50):
    clear_output(wait=True)
    display((i, step))
display("old", display_id="same").update(i)""")
    assert sorted(data["text/plain"] for data in on_screen(cell)) == ["(0, 49)", "(1, 49)", "0", "1"]
    assert cell.contents("clear_output") == []


def test_an_item_can_update_a_display_of_the_notebook(notebook):
    notebook.run("handle = display('waiting', display_id='mine')")
    cell = notebook.run("%%gpu_map i in [7] -o r\nhandle.update(i)")
    updates = {c["transient"]["display_id"]: c["data"] for c in cell.contents("update_display_data")}
    assert updates["mine"] == {"text/plain": "7"}


@pytest.mark.libraries
@pytest.mark.parametrize("ending", ["plt.show()", "None", "plt.plot([i])"])
def test_each_items_figure_shows_once(notebook, ending):
    notebook.run("import matplotlib.pyplot as plt")
    cell = notebook.run(f"%%gpu_map i in range(3) -o r\nplt.plot([0, i])\n{ending}")
    figures = [data["image/png"] for data in cell.displays if "image/png" in data]
    assert len(set(figures)) == len(figures) == 3


def test_a_display_that_fails_says_why(notebook):
    cell = notebook.run("""%%gpu_map _ in [0] -o r
class Report:
    def _repr_html_(self):
        raise KeyError("no" + "thing")
display(Report())""")
    assert "KeyError" in cell.stderr and "nothing" in cell.stderr


@pytest.mark.parametrize("module", ["tqdm", "tqdm.auto", "tqdm.notebook"])
def test_a_bar_redraws_in_place_and_leaves_one_line(notebook, module):
    notebook.run(f"{WAIT_FOR}\nfrom {module} import tqdm")
    cell = notebook.start("%%gpu_map _ in [0]\nfor i in tqdm(range(2), mininterval=0): wait_for(str(i))")
    for step in range(2):
        bar = re.compile(rf"\[item 0\] .*{step}/2")
        notebook.wait_for(lambda bar=bar: any(bar.search(data["text/plain"]) for data in cell.displays))
        (notebook.folder / str(step)).touch()
    notebook.finish(cell)
    assert len(cell.contents("display_data")) == 1
    assert re.fullmatch(r"\[item 0\] 100%[^\r\n]* 2/2 [^\r\n]*\n", cell.stdout) and not cell.stderr


def test_a_flood_keeps_both_ends_and_accounts_for_every_line(notebook):
    cell = notebook.run("%%gpu_map _ in [0]\nfor i in range(300_000): print(i)")
    shown = re.findall(r"\[item 0\] (\d+)", cell.stdout)
    left_out = re.findall(r"nbgpu: ([\d,]+) lines? left out here", cell.stdout)
    assert shown[:2000] + shown[-100:] == list(map(str, [*range(2000), *range(299_900, 300_000)]))
    assert len(shown) + sum(int(count.replace(",", "")) for count in left_out) == 300_000
    assert len(shown) < 20_000 and len(cell.messages) < 1000


def test_a_flood_of_displays_is_bounded(notebook):
    cell = notebook.run("%%gpu_map _ in [0]\nfor i in range(2000): display(i)")
    shown = re.findall(r"\d+$", "\n".join(data["text/plain"] for data in on_screen(cell)), re.M)
    assert (shown[0], shown[-1]) == ("0", "1999") and len(shown) < 700
    assert "displays left out here" in cell.stdout


def test_quiet_shows_nothing(notebook):
    notebook.run("import time")
    cell = notebook.run("%%gpu_map i in range(2) -q -o r\nprint(i)\ndisplay(i)\ntime.sleep(1.2)")
    assert (cell.text, cell.displays) == ("", [])


def test_one_panel_follows_the_call_and_ends_as_its_summary(notebook):
    notebook.run(WAIT_FOR)
    cell = notebook.start("%%gpu_map i in range(2) -o r\ni and wait_for('go')")
    running = re.compile(r"1 of 2 items.*item 1 +[\d. /]+[MG]iB +\d+%", re.S)
    notebook.wait_for(lambda: any(running.search(data["text/plain"]) for data in cell.displays))
    (notebook.folder / "go").touch()
    notebook.finish(cell)
    assert len(cell.contents("display_data")) == 1
    assert re.match(r"Done in .*, 2 of 2 items.*timeline.*#####", cell.displays[-1]["text/plain"], re.S)


def test_the_timeline_shows_the_time_of_crashed_and_stopped_items(notebook):
    notebook.run(WAIT_FOR)
    cell = notebook.start("%%gpu_map i in range(2) -o r\nprint('began')\nwait_for(str(i))\nos._exit(1)")
    notebook.wait_for(lambda: cell.stdout.count("began") == 2 and len(cell.displays) > 1)
    (notebook.folder / "0").touch()
    notebook.wait_for(lambda: "WorkerDied" in cell.stderr)
    notebook.interrupt()
    summary = notebook.finish(cell).displays[-1]["text/plain"]
    assert summary.startswith("Interrupted after") and "xxx" in summary and "~~~" in summary


def test_a_background_job_reports_under_its_own_cell(notebook):
    notebook.run(WAIT_FOR)
    first = notebook.run("%%gpu_map i in range(2) --background -o job\ni and wait_for('go')\nprint('ended')")
    second = notebook.start("print('other')\nr = job.result()")
    notebook.wait_for(lambda: second.stdout and any("1 of 2" in d["text/plain"] for d in first.displays))
    (notebook.folder / "go").touch()
    notebook.finish(second)
    notebook.wait_for(lambda: first.displays[-1]["text/plain"].startswith("Done in"))
    assert first.stdout == "[item 0] ended\n[item 1] ended\n"
    assert (second.text, on_screen(second)) == ("other\n", [])
