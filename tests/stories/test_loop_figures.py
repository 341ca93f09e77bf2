"""A whole loop shows and saves the figures of the plain one, whichever of its lines draw."""

import pytest

from tests.stories.whole_loops import start

pytestmark = pytest.mark.libraries

TOOLS = """
import glob, hashlib, pandas as pd, matplotlib.pyplot as plt
from matplotlib.backends.backend_pdf import PdfPages
plt.rcParams.update({"figure.figsize": (1, 1), "figure.dpi": 30})
for _each in glob.glob("*.png"): os.remove(_each)
out, best, pages = [], 0, 0
def work(k):
    assert k != 2 or count("mended")
    here(); mark(f"ran {k}")
    return float(f(k))
def begin(values): plt.figure(); plt.plot(values)
def whole(values): plt.figure(); plt.plot(values); plt.show(); return work(values[0])
def curve(value): plt.plot([0, value])
def tidy(k): open(os.devnull).close(); return work(k)
def saved(): return [hashlib.md5(open(each, "rb").read()).hexdigest() for each in sorted(glob.glob("*.png"))]
"""
LOOP = "for k in range(3):\n  "
COLLECTS = f"{LOOP}out.append(work(k))\n  "
CELLS = {
    "the results so far": f"{COLLECTS}plt.figure(); plt.plot(out); plt.savefig(f'{{k}}.png'); plt.show()",
    "axes": f"{COLLECTS}_, axes = plt.subplots(2); axes[0].plot([k, 0]); pd.Series(out).plot(ax=axes[1])",
    "a function begins it": f"{COLLECTS}begin(out); plt.title('title'); plt.show()",
    "the best is saved": f"{LOOP}y = work(k); begin([0, y])\n"
    "  if y > best: best = y; plt.savefig('b.png')\n  plt.close()",
    "shown now and then": f"{LOOP}plt.plot([0, work(k)])\n  if k % 2: plt.show()",
    "made above": f"plt.figure(dpi=9)\n{LOOP}plt.plot([work(k)]); plt.savefig(f'{{k}}.png'); plt.clf()",
    "a function has its own": f"{LOOP}out.append(whole([k, 0]))\n  begin(out); plt.show()",
    "axes that pandas gives": f"{COLLECTS}ax = pd.Series([k, 0]).plot(); ax.set_ylim(0, sum(out))\n"
    "  plt.savefig(f'{k}.png'); plt.close()",
    "work that closes something else": f"{LOOP}curve(tidy(k))",
    "a figure with a name": f"{LOOP}plt.figure('loss'); plt.plot([0, work(k)])",
    "a document for each pass": f"{COLLECTS}with PdfPages(f'{{k}}.pdf') as pdf:\n"
    "    begin(out); pdf.savefig(); plt.close(); pages += pdf.get_pagecount()",
    "pages": "with PdfPages('all.pdf') as pdf:\n for k in range(3):\n"
    "  y = work(k); begin([y]); pdf.savefig(); plt.close()\n pages = pdf.get_pagecount()",
}
SHARED = {
    "the current figure": f"{LOOP}plt.plot([0, work(k)])",
    "axes as items": "_, axes = plt.subplots(3)\nfor k, ax in enumerate(axes):\n  ax.plot([0, work(k)])",
}


def outcome(notebook, cell):
    pictures = [each["image/png"].strip() for each in notebook.run(cell).displays if "image/png" in each]
    return pictures, notebook.value("out, pages, saved()")


@pytest.mark.parametrize("name", CELLS)
def test_figures_are_those_of_the_plain_loop(notebook, marks, name):
    marks.set("mended")
    start(notebook, TOOLS)
    expected = outcome(notebook, CELLS[name])
    start(notebook, TOOLS)
    assert outcome(notebook, f"%%gpu_map\n{CELLS[name]}") == expected
    assert notebook.value("passes_at_home()") == 0


@pytest.mark.parametrize("name", SHARED)
def test_resume_draws_the_finished_passes_on_the_new_figure(notebook, marks, name):
    start(notebook, TOOLS)
    notebook.fail(f"%%gpu_map\n{SHARED[name]}")
    marks.set("mended")
    resumed = outcome(notebook, f"%%gpu_map --resume\n{SHARED[name]}")
    assert marks.count("ran 0") == 1
    assert resumed == outcome(notebook, SHARED[name])
