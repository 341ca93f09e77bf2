from nbgpu._display import tables
from nbgpu._display.views import Row, WorkerStatus

SCRIPT = "<script>alert(1)</script>"


def test_results_as_text():
    rows = [
        Row(0, "a", 1.5, "done", 1, 0.25),
        Row(1, "b", ValueError("bad"), "failed", 0, 75),
        Row(2, "c", None, "not run", None, None),
    ]
    assert tables.results_text(rows.__getitem__, 3, 1, 1).splitlines() == [
        "#  item  value                    worker        time",
        "0  'a'   1.5                           1      250 ms",
        "1  'b'   failed: ValueError: bad       0  1 min 15 s",
        "2  'c'   not run",
        "3 items: 1 done, 1 failed, 1 not run",
    ]


def test_no_results():
    assert tables.results_text([].__getitem__, 0, 0, 0) == "0 results"


def test_only_the_ends_of_many_results_are_read():
    asked = []

    def row(position):
        asked.append(position)
        return Row(position, position, position, "done", 0, 0.1)

    assert "100,000 results" in tables.results_html(row, 100_000, 0, 0)
    assert asked == [*range(10), *range(99_995, 100_000)]


def test_the_users_text_stays_text():
    rows = [Row(0, SCRIPT, SCRIPT, "done", 0, 1), Row(1, 1, ValueError(SCRIPT), "failed", 0, 1)]
    html = tables.results_html(rows.__getitem__, 2, 1, 0)
    html += tables.Status([WorkerStatus(0, "idle", node=SCRIPT)], {"env": SCRIPT})._repr_html_()
    assert "<script" not in html
    assert html.count("&lt;script&gt;") == 5


def test_status_as_text():
    workers = [
        WorkerStatus(0, "busy", 1, "T4", 41, item=7, memory=2**30, memory_total=2**34, load=0.9),
        WorkerStatus(1, "starting"),
    ]
    assert repr(tables.Status(workers, {"env": "A"})).splitlines() == [
        "worker  device      state             memory  load  pid",
        "     0  GPU 1 (T4)  item 7    1.0 / 16.0 GiB   90%   41",
        "     1  CPU         starting",
        "env: A",
    ]
    assert repr(tables.Status([], {})) == "No workers are running."
