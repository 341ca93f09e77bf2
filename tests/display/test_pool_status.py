from nbgpu._display import pool_status
from nbgpu._display.views import WorkerStatus

SCRIPT = "<script>alert(1)</script>"


def test_the_users_text_stays_text():
    html = pool_status.Status([WorkerStatus(0, "idle", node=SCRIPT)], {"env": SCRIPT})._repr_html_()
    assert "<script" not in html
    assert html.count("&lt;script&gt;") == 2


def test_status_as_text():
    workers = [
        WorkerStatus(0, "busy", 1, "T4", 41, item=7, memory=2**30, memory_total=2**34, load=0.9),
        WorkerStatus(1, "starting"),
    ]
    assert repr(pool_status.Status(workers, {"env": "A"})).splitlines() == [
        "worker  device      state             memory  load  pid",
        "     0  GPU 1 (T4)  item 7    1.0 / 16.0 GiB   90%   41",
        "     1  CPU         starting",
        "env: A",
    ]
    assert repr(pool_status.Status([], {})) == "No workers are running."
