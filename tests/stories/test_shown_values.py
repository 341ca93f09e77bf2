"""`Results` and the pool's status as a cell's output."""

import re

import pytest

SCRIPT = "<script>alert(1)</script>"


def test_results_show_as_a_table(notebook):
    shown = notebook.run("%%gpu_map word in ['a', 'b']\nword * 2").displays[-1]
    assert re.search(r"^1 +b +bb +[01] +[\d.]+ m?s$", shown["text/plain"], re.M)
    assert "<table" in shown["text/html"] and "2 results" in shown["text/html"]


def test_many_results_and_large_tensors_make_a_small_table(notebook):
    shown = notebook.run("nbgpu.map(abs, range(100_000), seed='off')").displays[-1]
    assert "99999" in shown["text/plain"] and "100,000 results" in shown["text/plain"]
    assert len(shown["text/plain"].splitlines()) < 20 and len(shown["text/html"]) < 30_000
    shown = notebook.run("%%gpu_map n in [2000]\nimport torch\n{'w': torch.ones(n, n)}").displays[-1]
    assert "tensor(shape=(2000, 2000), float32)" in shown["text/plain"]


def test_the_users_text_stays_text(notebook):
    cell = notebook.run(f"""%%gpu_map fails, text in enumerate([{SCRIPT!r}] * 2) --keep-going
print(text)
if fails:
    raise ValueError(text)
text""")
    html = "".join(data.get("text/html", "") for data in cell.displays)
    assert "<script" not in html and html.count("&lt;script&gt;") == 4
    assert f"[item 0] {SCRIPT}" in cell.stdout


def test_the_pool_shows_a_row_for_each_worker(notebook):
    notebook.run("%%gpu_all -o pids\nos.getpid()")
    pids = notebook.value("list(pids)")
    shown = notebook.run("%gpu_pool").displays[-1]
    for index, pid in enumerate(pids):
        assert re.search(rf"^ +{index} +[CG]PU.* idle .* {pid}$", shown["text/plain"], re.M)
        assert f">{pid}</td>" in shown["text/html"]


def test_to_frame_spreads_a_dict_into_columns(notebook):
    notebook.run("%%gpu_map n in [2, 0] --keep-going -o r\n{'half': 1 / n, 'twice': 2 * n}")
    notebook.run("frame = r.to_frame()")
    assert notebook.value("list(frame)") == ["item", "half", "twice", "status", "worker", "seconds"]
    assert notebook.value("frame['item'].tolist()") == [2, 0]
    assert notebook.value("frame['status'].tolist()") == ["done", "failed"]
    assert notebook.value("frame['half'].fillna(-1).tolist()") == [0.5, -1]


@pytest.mark.libraries
@pytest.mark.parametrize(
    "ending",
    [
        "plt.plot([i, 1])",
        "plt.plot([i, 1])\nplt.show()",
        "plt.plot([i, 1])\nplt.title('loss')",
        "fig, ax = plt.subplots()\nax.imshow([[i, 1]])",
        "plt.imshow([[i, 1]])\nplt.axis('off')",
        "plt.imshow([[i, 1]])\nplt.colorbar()",
        "plt.bar([0, 1], [i, 1])",
        "plt.boxplot([i, 1])",
        "fig, axes = plt.subplots(2)\naxes[0].hist([i, 1])",
    ],
)
def test_a_cell_that_only_plots_shows_its_figures_and_no_table(notebook, ending):
    cell = notebook.run(f"%%gpu_map i in range(2)\nimport matplotlib.pyplot as plt\n{ending}")
    assert sum("image/png" in data for data in cell.displays) == 2
    assert cell.contents("execute_result") == []


@pytest.mark.parametrize(
    ("code", "values"),
    [
        ("%%gpu_map i in range(2)\nprint(i)", [None, None]),
        ("%%gpu_map i in range(2)\nloss = i", [None, None]),
        ("%%gpu_map i in range(2)\ni + 1;", [1, 2]),
        ("%%gpu_map for i in range(2):\n    max(i,\n        1);  # it's quiet\n\n# done\n", [1, 1]),
        ("%%gpu_all\n7;", [7, 7]),
        ("%%gpu_map\nr = []\nfor i in range(2):\n    r.append(abs(i))\nr;", [0, 1]),
        ("%%time\n%%gpu_map i in range(2)\nprint(i)", [None, None]),
    ],
)
def test_a_cell_that_only_prints_or_ends_in_a_semicolon_shows_no_table(notebook, code, values):
    assert notebook.run(code).contents("execute_result") == []
    assert notebook.value("list(_)") == values
    assert len(notebook.run("_").contents("execute_result")) == 1


@pytest.mark.libraries
@pytest.mark.parametrize("body", ["i or None", "[]", "';'", "i  # as it is;", "i, plt.plot([i])"])
def test_any_real_value_shows_the_table(notebook, body):
    cell = notebook.run(f"%%gpu_map i in range(2)\nimport matplotlib.pyplot as plt\n{body}")
    assert "2 results" in cell.contents("execute_result")[0]["data"]["text/plain"]


def test_a_program_gets_the_values_that_a_cell_would_not_show(notebook):
    notebook.run("r = get_ipython().run_cell_magic('gpu_map', 'i in range(2)', 'i + 1;')")
    assert notebook.value("list(r), r is nbgpu.last()") == ([1, 2], True)
    assert len(notebook.run("r").contents("execute_result")) == 1


@pytest.mark.parametrize("body", ["print(1 / i)", "1 / i;"])
def test_a_failure_brings_the_table_back(notebook, body):
    cell = notebook.run(f"%%gpu_map i in range(2) --keep-going -q\n{body}")
    assert "ZeroDivisionError" in cell.contents("execute_result")[0]["data"]["text/plain"]


def test_a_background_cell_gives_its_job_whatever_its_ending(notebook):
    notebook.run("%%gpu_map i in range(2) --background\ni;")
    assert notebook.value("list(_.result())") == [0, 1]
