"""What a whole loop prints, displays and logs is the plain cell's, and so is what its handlers find."""

import re

import pytest

from tests.stories.whole_loops import ends_as_plainly, start

TOOLS = """
import glob, logging
from IPython.display import clear_output, display
for _each in glob.glob("mark-*"): os.remove(_each)
out, total = [], 0
def one(): return int(np.ones(()))  # A sum of this is bookkeeping, and no counter.
def behind(k):
    "Has the first pass end after the second."
    if k == 1: mark("ahead")
    if k == 0 and nbgpu.worker(): until("ahead")
"""


def page(cell):
    """A cell's outputs without the panel: each stretch of a stream, and each display's text."""
    outputs = []
    for message in cell.messages:
        kind, content = message["msg_type"], message["content"]
        if kind == "stream" and outputs and outputs[-1][0] == content["name"]:
            outputs[-1][1] += content["text"]
        elif kind == "stream":
            outputs.append([content["name"], content["text"]])
        elif kind == "clear_output" or (kind == "display_data" and not content.get("transient")):
            outputs.append([kind, content.get("data", {}).get("text/plain")])
    return outputs


def shows_alike(notebook, loop, before="", options=""):
    start(notebook, TOOLS + before)
    plain = notebook.finish(notebook.start(loop, history=False))
    start(notebook, TOOLS + before)
    cell = notebook.attempt(f"%%gpu_map {options}\n{loop}")
    assert (page(cell), cell.error) == (page(plain), plain.error), cell.traceback
    assert page(cell)


def panels(cell):
    return [each["text/plain"] for each in cell.displays if "text/html" in each]


BODIES = {
    "work alone": ["print('fold', k); behind(k); print(f(k))"],
    "around a step": ["print('fold', k); behind(k)", "total += f(k)", "print(total)", "print('end', f(k))"],
    "in an inner loop": ["behind(k)", "for j in range(3): print(f(j)); total += one(); print(total)"],
    "without newlines": ["print(k, end=' '); behind(k)", "out.append(f(k))", "print(len(out), end=';')"],
    "blank lines": ["print(); behind(k); print('\\n', f(k), '\\n')"],
    "displays": ["print(k); display([f(k)]); behind(k)", "total += f(k); display(total)", "display(f(k))"],
    "a screen that is cleared": ["clear_output(wait=True); behind(k); print(f(k))"],
    "a break in the work": ["print(f(k)); behind(k)", "if k == 0: break"],
    "a break in a step": ["print(k); behind(k)", "total += one()", "if total == 2: break", "print(f(k))"],
    "an error in the work": ["print(f(k)); behind(k); print(1 / k)"],
    "an error in a step": ["print(k); behind(k)", "total += one()", "assert total < 2", "print(f(k))"],
}


@pytest.mark.parametrize("name", BODIES)
def test_the_cell_shows_what_the_plain_one_does(notebook, marks, name):
    shows_alike(notebook, "\n  ".join(["for k in range(3):", *BODIES[name]]))


def test_nothing_is_shown_of_the_work_that_follows_a_tried_step_which_raises(notebook, marks):
    start(notebook, TOOLS)
    body = (
        "try: y = f(k); total += 1 / (total - k); print('fine', f(k))\n  except ArithmeticError: print('bad')"
    )
    lines = notebook.run(f"%%gpu_map\nfor k in range(3):\n  {body}").stdout.splitlines()
    assert [each for each in lines if not each.startswith("nbgpu: ")] == ["bad", "fine 2", "fine 5"]


def test_many_lines_are_all_shown(notebook, marks):
    shows_alike(notebook, "for k in range(3):\n  behind(k)\n  for j in range(2000): print(k, f(j))")


def test_a_redirection_around_the_loop_gets_the_output(notebook, marks):
    loop = "with contextlib.redirect_stdout(text):\n  for k in range(3):\n    behind(k); print(f(k))"
    ends_as_plainly(notebook, f"{TOOLS}import io; text = io.StringIO()", loop, "text.getvalue()")


def test_log_records_reach_a_file_in_order_and_none_after_a_break(notebook, marks):
    before = """
log = logging.getLogger("folds"); log.setLevel("INFO"); log.propagate = False
for _each in log.handlers[:]: log.removeHandler(_each); _each.close()
log.addHandler(logging.FileHandler("folds.log", "w"))
def fold(k): log.info("fold %s", k); behind(k); log.info("score %s", f(k))
"""
    loop = "for k in range(5):\n  fold(k)\n  total += one(); log.info(total)\n  if total == 3: break"
    ends_as_plainly(notebook, TOOLS + before, loop, "open('folds.log').read()")


def test_the_oldest_pass_is_live_and_the_panel_has_the_latest_line_of_the_others(notebook, marks):
    start(notebook, TOOLS)
    cell = notebook.start(
        "%%gpu_map\nfor k in range(2):\n  print('first', k); print('latest', k); until('go')"
    )
    notebook.wait_for(lambda: "latest 0" in cell.stdout and any("latest 1" in each for each in panels(cell)))
    assert cell.stdout == "first 0\nlatest 0\n" and not any("first 1" in each for each in panels(cell))
    marks.set("go")
    assert notebook.finish(cell).stdout == "first 0\nlatest 0\nfirst 1\nlatest 1\n"


def test_of_a_passs_bar_the_last_state_is_shown(notebook, marks):
    start(notebook, f"{TOOLS}from tqdm import trange")
    body = "for _ in trange(3, mininterval=0, desc=str(k)):\n    for _ in trange(2, leave=False): behind(k)"
    lines = notebook.run(f"%%gpu_map\nfor k in range(2):\n  f(k)\n  {body}").stderr.splitlines()
    assert [line[:7] for line in lines] == ["0: 100%", "1: 100%"]


# They point at a function, at the loop, and into a library.
WARNINGS = [
    'warnings.warn("old" + " way")',
    'warnings.warn("old" + " way", stacklevel=2)',
    'with contextlib.ExitStack() as stack: stack.callback(warnings.warn, "old" + " way")',
]


@pytest.mark.local
@pytest.mark.parametrize(("action", "times"), [("default", 1), ("always", 4)])
@pytest.mark.parametrize("warning", WARNINGS)
def test_a_warning_comes_as_often_as_in_the_plain_loop(notebook, marks, action, times, warning):
    before = f"""warnings.filterwarnings({action!r}, "old")
def g(k):
    behind(k)
    {warning}
    print("after", file=sys.stderr)
"""
    start(notebook, TOOLS + before)
    shown = notebook.run("%%gpu_map\nfor k in range(4):\n  g(k)").stderr
    assert (shown.count("old way"), shown.count("after\n")) == (times, 4)


@pytest.mark.parametrize("end", [" ", "\n"])
def test_a_pass_that_runs_again_goes_on_with_the_line_that_it_has_begun(notebook, marks, end):
    loop = f"""for k in range(2):
  print(len(out), end=" "); put(k, len(out)); print(len(out), end={end!r})
  out.append(os.path.exists(f"new{{k}}"))"""
    start(notebook, TOOLS + "def put(k, n):\n  with open(f'new{k}', 'w') as file: file.write(str(n))")
    printed = notebook.run(f"%%gpu_map\n{loop}").stdout
    assert re.sub("nbgpu: .*\n", "", printed) == f"0 0{end}1 1{end}"


def test_a_live_pass_that_runs_again_shows_nothing_twice(notebook, marks):
    before = """
A = np.zeros(2)
def g(k):
    print("work", k); display(k)
    until("seen")
    A[0] += 1
    print("done", A[0])
"""
    start(notebook, TOOLS + before)
    cell = notebook.start("%%gpu_map\nfor k in range(2):\n  g(k)")
    notebook.wait_for(lambda: {"text/plain": "0"} in cell.displays)
    marks.set("seen")
    lines = [each for each in notebook.finish(cell).stdout.splitlines() if not each.startswith("nbgpu: ")]
    assert lines == ["work 0", "done 1.0", "work 1", "done 2.0"]
    assert [text for kind, text in page(cell) if kind == "display_data"] == ["0", "1"]


def test_resume_shows_what_later_passes_had_printed(notebook, marks):
    start(notebook, TOOLS)
    loop = "for k in range(3):\n  print(f(k)); mark(k)\n  if k == 1 and not count('mended'): until(2); 1 / 0"
    assert notebook.fail(f"%%gpu_map\n{loop}").stdout == "1\n2\n"
    marks.set("mended")
    assert notebook.run(f"%%gpu_map --resume\n{loop}").stdout.endswith("2\n5\n") and marks.count(2) == 1


def test_of_a_flood_that_must_wait_both_ends_are_kept(notebook, marks):
    start(notebook, TOOLS)
    body = "if k == 0: until('ahead')\n  for j in range(k * 30_000): print(j, 'x' * 99)\n  mark('ahead')"
    text = notebook.run(f"%%gpu_map\nfor k in range(2):\n  {body}").stdout
    assert len(text) < 1_300_000 and "characters left out here" in text
    assert text.startswith("0 x") and text.splitlines()[-1].startswith("29999 x")


def test_quiet_shows_only_what_the_notebook_prints(notebook, marks):
    start(notebook, TOOLS)
    cell = notebook.run(
        "%%gpu_map -q\nfor k in range(2):\n  print(f(k)); display(k)\n  total += k * one(); print(total)"
    )
    assert page(cell) == [["stdout", "0\n1\n"]]


@pytest.mark.parametrize(
    ("body", "is_told"),
    [
        ("out.append(random.random())", True),
        ("out.append(torch.rand(1))", True),
        ("out.append(rng.random())", True),
        ("torch.manual_seed(k); out.append(torch.rand(1))", False),
        ("out.append(np.random.default_rng(k).random())", False),
    ],
)
def test_the_summary_tells_of_random_numbers_that_no_pass_has_seeded(notebook, marks, body, is_told):
    start(notebook, f"{TOOLS}rng = np.random.default_rng(0)")
    cell = notebook.run(f"%%gpu_map\nfor k in range(3):\n  {body}")
    assert any("had not seeded" in each for each in panels(cell)) == is_told


def test_an_error_in_the_bookkeeping_is_a_failure_and_the_debugger_says_where_to_look(notebook, marks):
    start(notebook, TOOLS)
    cell = notebook.start("%%gpu_map\nfor k in range(3):\n  until('go')\n  out[k] = f(k)")
    notebook.wait_for(lambda: any("elapsed" in each for each in panels(cell)))
    marks.set("go")
    assert notebook.finish(cell).error == "IndexError"
    assert panels(cell)[-1].startswith("Failed after")
    assert "%debug" in notebook.attempt("%gpu_debug").text


@pytest.mark.libraries
def test_a_first_figure_inside_rc_context_leaves_later_ones_shown(light_notebook):
    notebook = light_notebook()
    notebook.run("import matplotlib.pyplot as plt\n%gpu_pool start -n 1")
    notebook.run("%%gpu_map\nfor k in range(1):\n  with plt.rc_context(): plt.close(plt.figure())")
    cell = notebook.run("%%gpu_map\nfor k in range(2):\n  plt.figure(); plt.plot([k])")
    assert sum("image/png" in each for each in cell.displays) == 2


FAILING = {
    "the work": [
        "v = torch.full((2,), f(k))",
        "if k == 2: raise ValueError(k)",
        "w = v + 1",
        "out.append(w)",
    ],
    "the work, after a step": ["v = w = np.ones(2) * k", "out.append(v)", "w = f(v)[: 1 // (k != 2)]"],
    "a step": ["v = np.full(2, f(k))", "w = v + 1", "total += 1 // (2 - len(out))", "out.append(k)"],
    "a step, before more work": ["v = np.full(2, f(k))", "out.append(1 // (2 - len(out)))", "w = v = f(v)"],
}


def tried(name):
    return "\n    ".join(["try:\n  for k in range(5):", *FAILING[name]])


@pytest.mark.parametrize("name", FAILING)
def test_a_handler_finds_the_names_and_the_bookkeeping_of_the_failing_pass(notebook, marks, name):
    handler = "except (ValueError, ArithmeticError) as e: found = k, v, w, repr(e)"
    ends_as_plainly(notebook, TOOLS, f"{tried(name)}\n{handler}")


@pytest.mark.parametrize(
    "line",
    [
        "lists[k].append(f(1 // k))",
        "lists[f'fold {k + 1}'] += [f(1 // k)]",
        "lists[1 // k].append(f(k))",
        "plain.setdefault(k, []).append(f(1 // k))",
    ],
)
@pytest.mark.parametrize(
    "cell",
    [
        "for k in (1, 0, 2):\n  try: {}\n  except ArithmeticError: pass",
        "try:\n  for k in (1, 0, 2): {}\nexcept ArithmeticError: pass",
    ],
)
def test_a_key_that_is_looked_up_before_the_work_raises_is_there(notebook, cell, line):
    before = "lists, plain = collections.defaultdict(list), {}"
    assert "nbgpu: the loop runs" not in ends_as_plainly(notebook, before, cell.format(line)).text


def test_a_handler_finds_the_rest_of_an_iterator(notebook, marks):
    loop = "try:\n  for k in rest:\n    out.append(1 // f(k - 2) // (k - 2))\nexcept ZeroDivisionError: pass"
    ends_as_plainly(notebook, f"{TOOLS}rest = iter(range(9))", loop, "list(rest)")


def test_finally_finds_the_names_too_and_the_error_is_the_passs_own(notebook, marks):
    start(notebook, TOOLS)
    loop = f"{tried('the work')}\nfinally: found = k, v.tolist(), w.tolist()"
    cell = notebook.fail(f"%%gpu_map\n{loop}")
    assert cell.error == "ValueError" and "raise ValueError(k)" in cell.traceback
    assert notebook.value("found, list(nbgpu.last().errors)") == ((2, [5, 5], [3, 3]), [2])
    assert notebook.run(f"%%gpu_map --resume\n{loop.replace('== 2', '== 9')}").error is None
    assert notebook.value("len(out)") == 5


@pytest.mark.parametrize("heading", ["for k in tqdm(range(3)):", "bar = tqdm(range(3))\nfor k in bar:"])
def test_the_panel_does_not_cut_a_bar_in_two(notebook, marks, heading):
    start(notebook, f"{TOOLS}from tqdm import tqdm")
    cell = notebook.start(f"%%gpu_map\n{heading}\n  until('go')")
    notebook.wait_for(lambda: any("0 of 3 items" in each for each in panels(cell)))
    marks.set("go")
    kinds = [each["msg_type"] for each in notebook.finish(cell).messages]
    assert "display_data" not in kinds[kinds.index("stream") :] and "3/3" in cell.stderr


BLOCKS = {
    "np.printoptions(precision=1)": "print(np.array(out) / 3)",
    "pd.option_context('display.precision', 1)": "print(pd.Series(out) / 3)",
    "np.errstate(divide='ignore')": "print(np.array(out) / 0)",
    "ignoring()": "print(np.mean(out[9:]))",
    "inside('d')": "np.save('out', out); print(os.path.basename(os.getcwd()), len(out))",
    "contextlib.redirect_stdout(None)": "print(out)",
}
MANAGERS = """
import pandas as pd, warnings
os.makedirs("d", exist_ok=True)
@contextlib.contextmanager
def ignoring():
    with warnings.catch_warnings(): warnings.simplefilter("ignore"); yield
@contextlib.contextmanager
def inside(folder): os.chdir(folder); yield; os.chdir("..")
"""


@pytest.mark.parametrize("manager", BLOCKS)
def test_a_with_block_holds_for_the_bookkeeping_in_it_and_no_longer(notebook, marks, manager):
    loop = f"for k in range(2):\n  with {manager}:\n    out.append(f(k)); {BLOCKS[manager]}"
    loop += "\n  print(np.array(out) / 7)"
    start(notebook, TOOLS + MANAGERS)
    expected = notebook.run(loop).text.splitlines()
    start(notebook, TOOLS + MANAGERS)
    lines = notebook.run(f"%%gpu_map\n{loop}").text.splitlines()
    assert lines[1:] == expected and "redirected" in lines[0] if "redirect" in manager else lines == expected


def test_a_log_that_is_set_up_later_keeps_records_off_the_screen(light_notebook):
    notebook = light_notebook()
    notebook.run("import logging, time")
    cell = "%%gpu_map\nfor k in range(2):\n  time.sleep(0); logging.warning('fold %s', k)"
    assert notebook.run(cell).stderr == "WARNING:root:fold 0\nWARNING:root:fold 1\n"
    notebook.run("logging.basicConfig(filename='log', force=True)")
    assert not notebook.run(cell).stderr and notebook.value("open('log').read().count('fold')") == 2
