"""`Results` and the pool's status as a cell's output."""

import re

SCRIPT = "<script>alert(1)</script>"


def test_results_show_as_a_table(notebook):
    shown = notebook.run("%%gpu_map word in ['a', 'b']\nword * 2").displays[-1]
    assert re.search(r"^1 +b +bb +[01] +[\d.]+ m?s$", shown["text/plain"], re.M)
    assert "<table" in shown["text/html"] and "2 results" in shown["text/html"]


def test_many_results_and_large_tensors_make_a_small_table(notebook):
    shown = notebook.run("nbgpu.map(abs, range(100_000))").displays[-1]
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
