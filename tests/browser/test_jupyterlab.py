import nbformat
from playwright.sync_api import expect

from tests.browser.lab import START
from tests.kernel import ROOT


def test_the_quickstart_runs(lab):
    notebook = nbformat.read(ROOT / "notebooks" / "quickstart.ipynb", as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for cell in code:
        cell.update(outputs=[], execution_count=None)
    lab.open("quickstart.ipynb", notebook)
    for index in range(len(code)):
        lab.run(index)

    outputs = [output for cell in lab.save("quickstart.ipynb").cells for output in cell.get("outputs", [])]
    assert [output.ename for output in outputs if output.output_type == "error"] == []
    assert lab.page.locator(".jp-OutputArea", has_text="539").count() > 0


def test_progress_moves_and_stop_keeps_what_had_finished(lab, release):
    lab.new("stop.ipynb", START, "%%gpu_map i in range(6) -o r\nwait_for(f'stop{i}')\ni * 10", "r.completed")
    lab.run(0)
    output = lab.start(1)
    for done in range(3):
        release(f"stop{done}")
        expect(output).to_contain_text(f"{done + 1} of 6 items")
    expect(output).to_contain_text("item 4")
    lab.photograph("running")

    lab.press_stop()
    expect(lab.finish(1)).to_contain_text("KeyboardInterrupt")
    expect(output).to_contain_text("Interrupted after")
    expect(output.locator("table", has_text="timeline")).to_have_count(1)
    expect(lab.run(2)).to_contain_text("{0: 0, 1: 10, 2: 20}")


def test_an_error_and_a_figure_show_in_both_themes(lab):
    cell = """
%%gpu_map n in [2, 0]
import matplotlib.pyplot as plt
slope = 1 / n
plt.figure(figsize=(4, 1.5))
plt.plot([0, slope])
slope
"""
    lab.new("error.ipynb", START, cell, "%gpu_pool")
    lab.run(0)
    output = lab.run(1)
    error = output.locator("[data-mime-type='application/vnd.jupyter.stderr']").last
    expect(error).to_contain_text("ZeroDivisionError: division by zero")
    expect(error).to_contain_text("slope = 1 / n")
    expect(output.locator("img")).to_have_count(1)
    assert output.locator("img").evaluate("image => image.naturalWidth") > 100

    table = lab.run(2)
    colours = set()
    for theme in ("Dark", "Light"):
        lab.use_theme(theme)
        lab.photograph(theme.lower())
        colours.add(table.locator("td").first.evaluate("cell => getComputedStyle(cell).color"))
    assert len(colours) == 2


def test_the_users_text_is_neither_markup_nor_mathematics(lab):
    text = "<img src=data:,> $a$"
    cell = f"%%gpu_map text in [{text!r}] --keep-going\nprint(text)\nraise ValueError(text)"
    lab.new("text.ipynb", START, cell, "from IPython.display import HTML\nHTML('$a$')")
    lab.run(0)
    output = lab.run(1)
    expect(lab.run(2).locator("mjx-container")).to_have_count(1)  # So MathJax has had its turn.
    expect(output).to_contain_text(f"[item 0] {text}")
    expect(output.locator("td", has_text=text)).to_have_count(2)
    expect(output.locator("img, mjx-container")).to_have_count(0)


def test_a_flood_passes_the_servers_rate_limits(lab):
    lab.new("flood.ipynb", START, "%%gpu_map _ in [0] -o r\nfor i in range(300_000):\n    print('line', i)")
    lab.run(0)
    output = lab.run(1)
    for text in ("[item 0] line 0", "lines left out here", "[item 0] line 299999"):
        expect(output).to_contain_text(text)
    assert "rate exceeded" not in lab.server.log.read_text()


FOLDS = """
scores = []
for k, (a, b) in enumerate(tqdm(KFold(4).split(X), total=4, ncols=60), 1):
    print(f"Fold {k}")
    model = LogisticRegression(max_iter=500).fit(X[a], y[a])
    wait_for(f"fold{k}")
    print(confusion_matrix(y[b], model.predict(X[b])))
    scores.append(model.score(X[b], y[b]))
    print(f"accuracy {scores[-1]:.3f}, mean so far {sum(scores) / k:.3f}")
"""
IRIS = """
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import confusion_matrix
from sklearn.model_selection import KFold
from sklearn.utils import shuffle
from tqdm import tqdm
X, y = shuffle(*load_iris(return_X_y=True), random_state=0)
"""


def test_a_k_fold_reads_as_its_plain_run(lab, release):
    def stream(index, name):
        outputs = lab.save("folds.ipynb").cells[index].outputs
        return "".join(each.text for each in outputs if each.get("name") == name)

    lab.new("folds.ipynb", START + IRIS, f"%%gpu_map{FOLDS}", FOLDS)
    lab.run(0)
    output = lab.start(1)
    for text in ("Fold 1", "0 of 4 items", "item 1: Fold 2", "0/4"):
        expect(output).to_contain_text(text)
    lab.photograph_cell(1, "folds-running")
    for k in (4, 3, 2, 1):
        release(f"fold{k}")
    lab.finish(1)
    lab.run(2)

    assert stream(1, "stdout") == stream(2, "stdout") and "Fold 4" in stream(1, "stdout")
    assert "4/4" in stream(1, "stderr")
    lab.page.set_viewport_size({"width": 1000, "height": 1500})
    lab.photograph_cell(1, "folds-mapped")
    lab.photograph_cell(2, "folds-plain")
