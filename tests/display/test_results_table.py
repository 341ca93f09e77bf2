import base64
import collections
import dataclasses
import io
import re
from pathlib import Path

import IPython.display
import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

from nbgpu._display.results_table import has_content, table_html, table_text
from nbgpu._display.views import ResultRows, Row
from tests.display.made_up import row, trials_of

SCRIPT = "<script>alert(1)</script>"


def cells(*rows, live=False):
    """The lines of the table as lists of cells, without those that are empty."""
    return [re.split(r"  +", line.strip()) for line in table_text(trials_of(rows), live).splitlines()]


def positions(text):
    return [int(number) for number in re.findall(r"^ *(\d+)  ", text, re.M)]


def thumbnails(*values):
    html = table_html(trials_of([row(position, value) for position, value in enumerate(values)]))
    return [Image.open(io.BytesIO(base64.b64decode(data))) for data in re.findall(r'base64,([^"]+)', html)]


def test_a_sweep_has_a_column_for_each_target_key_and_metric():
    rows = [
        Row(0, {"lr": 9.12345678e-05, "opt": "adam"}, {"acc": 0.912345}, "done", 1, 0.25, {"loss": 0.5}),
        Row(1, {"lr": 0.1, "opt": "sgd"}, ValueError("bad"), "failed", 0, 75, {"loss": float("nan")}),
        Row(2, {"lr": 1, "opt": "sgd"}, None, "pruned", 0, 2, {"acc": 0.25}),
        Row(3, {"lr": 10, "opt": "sgd"}, None, "not run", None, None),
    ]
    assert table_text(trials_of(rows)).splitlines() == [
        "#          lr  opt       acc  loss  worker        time  status",
        "0  9.1235e-05  adam  0.91234   0.5       1      250 ms  done",
        "1         0.1  sgd             nan       0  1 min 15 s  failed: ValueError: bad",
        "2           1  sgd      0.25             0       2.0 s  pruned",
        "3          10  sgd                                      not run",
        "4 items: 1 done, 1 failed, 1 pruned, 1 not run",
    ]


def test_no_results():
    assert table_text(trials_of([])) == "0 results"


@dataclasses.dataclass
class Scores:
    top1: float


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        (row(0, {"val": {"a": 1, "b": 2}}, lr=3), {"lr": "3", "val.a": "1", "val.b": "2"}),
        (row(0, Scores(0.5), lr=3), {"lr": "3", "top1": "0.5"}),
        (row(0, collections.namedtuple("Pair", "x y")(1, 2), lr=3), {"lr": "3", "x": "1", "y": "2"}),
        (row(0, {"lr": 0.1, "sizes": [8]}, lr=0.1, sizes=[8]), {"lr": "0.1", "sizes": "[8]"}),
        (row(0, {"lr": 0.2, "time": 7}, lr=0.1), {"lr": "0.1", "value.lr": "0.2", "value.time": "7"}),
        (row(0, {"loss": 1}, metrics={"loss": 2}, lr=3), {"lr": "3", "loss": "1"}),
        (row(0, None, metrics={"lr": 2}, lr=3), {"lr": "3", "lr (logged)": "2"}),
        (Row(0, {"value": 1}, 2, "done", None, None), {"value": "1", "result": "2"}),
    ],
    ids=range(8),
)
def test_what_becomes_a_column(shown, expected):
    header, line, _ = cells(shown)
    assert (header[1:-2], line[1:]) == (list(expected), list(expected.values()))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (123456789012, "123456789012"),
        (123456.789, "1.2346e+05"),
        (np.float32(0.1), "0.1"),
        (np.int64(1234567), "1234567"),
        (torch.tensor([1 / 3], requires_grad=True), "0.33333"),
        ((1 / 3, "a"), "(0.33333, 'a')"),
        (True, "True"),
        ("", "''"),
        ("two\nlines", "two lines"),
        (torch.nn.ReLU, "ReLU"),
        (Path("/data", "x" * 200, "a.png"), f"/data/{'x' * 17}…{'x' * 40}/a.png"),
        (f"data/{'x' * 200}/a.png", f"data/{'x' * 18}…{'x' * 40}/a.png"),
        ("word " * 100, "word " * 13 + "word…"),
    ],
    ids=range(13),
)
def test_a_cell(value, expected):
    assert cells(row(0, value))[1] == ["0", "0", expected]


def test_of_too_many_columns_those_that_differ_are_kept():
    same = {f"k{number}": 0 for number in range(30)}
    header, *_, note, _ = cells(row(0, **same, lr=1), row(1, **same, lr=2))
    assert header == ["#", *list(same)[:11], "lr", "worker", "time"]
    assert note == ["and 19 more columns: see .to_frame(targets=True) and .history()"]


def test_results_of_older_code_are_marked():
    assert cells(row(0, 5, is_outdated=True), row(1, 6))[1:] == [
        ["*0", "0", "5"],
        ["1", "1", "6"],
        ["* made by older code"],
        ["2 results (1 made by older code)"],
    ]


def test_a_long_table_shows_its_ends_and_its_failures_and_reads_no_other_row():
    asked = set()

    def at(position):
        asked.add(position)
        return row(position, KeyError(), "failed") if position == 777 else row(position, 1)

    text = table_text(ResultRows(100_000, at, lambda: {"done": 99_999, "failed": 1}, [777]))
    assert positions(text) == sorted(asked) == [*range(10), 777, *range(99_995, 100_000)]


def test_thousands_of_failures_are_listed_by_their_error():
    rows = [row(n, KeyError(n) if n in (70, 72) else ValueError(n), "failed") for n in range(5000)]
    assert table_text(trials_of(rows)).splitlines()[-3:] == [
        "4,943 more failed (50-69, 71, 73-4994), the first with ValueError: 50",
        "2 more failed (70, 72), the first with KeyError: 70",
        "5,000 items: 5,000 failed",
    ]
    rows = [row(n, ValueError(), "failed") if n % 2 else row(n) for n in range(5000)]
    assert "157, 159 and 2,417 others: see .errors)" in table_text(trials_of(rows))


@pytest.mark.parametrize("running", [[500, 501], []])
def test_the_live_table_shows_what_failed_runs_and_has_just_ended(running):
    asked = set()

    def at(position):
        asked.add(position)
        if position == 3:
            return row(3, KeyError(), "failed")
        return row(position, 1, "running" if position in running else "done" if position < 502 else "not run")

    text = table_text(ResultRows(10**6, at, pytest.fail, [3], running), live=True)
    assert positions(text) == [3, *range(487, 502)]
    assert text.endswith("16 of 1,000,000 rows") and len(asked) < 40


def test_a_table_of_none_has_nothing_to_say():
    silent = [row(0), row(1, status="running")]
    assert not has_content(trials_of(silent))
    assert table_html(trials_of(silent), live=True) == table_text(trials_of(silent), live=True) == ""
    for last in (row(2, 0), row(2, metrics={"loss": 1}), row(2, KeyError(), "failed")):
        assert has_content(trials_of([*silent, last]))


def test_the_live_table_calls_no_repr_of_the_users_and_reads_no_gpu():
    class Slow:
        def __repr__(self):
            pytest.fail("its repr was called")

    class OnGpu(torch.Tensor):
        is_cpu, device = False, torch.device("cuda:0")
        item = tolist = pytest.fail

    value = {"a": [Slow()], "b": torch.ones(1).as_subclass(OnGpu)}
    assert cells(row(0, value), live=True)[1][2:4] == ["[<Slow>]", "tensor(shape=(1,), float32, cuda:0)"]


def test_an_object_that_raises_at_every_touch_is_named():
    class Hostile:
        def __getattribute__(self, name):
            raise RuntimeError(name)

    html = table_html(trials_of([row(0, {"a": Hostile(), Hostile(): 1}, x=Hostile()), row(1, Hostile())]))
    assert html.count("&lt;Hostile&gt;") == 4


def test_the_users_text_stays_text():
    rows = [
        row(0, {SCRIPT: SCRIPT}, metrics={f"m{SCRIPT}": 1}, **{f"t{SCRIPT}": f'">{SCRIPT * 5}'}),
        row(1, ValueError(SCRIPT), "failed"),
    ]
    html = table_html(trials_of(rows))
    assert "<script" not in html and "mathjax_ignore" in html
    assert "ValueError: &lt;script&gt;" in html and 'title="&quot;&gt;&lt;script&gt;' in html


def test_images_have_thumbnails():
    red = Image.new("RGB", (1024, 512), "red")
    red.save(file := io.BytesIO(), "png")
    channels_first = torch.tensor([1.0, 0, 0]).reshape(3, 1, 1).expand(3, 512, 1024)
    shown = thumbnails(red, IPython.display.Image(file.getvalue()), np.array(red), {"x": channels_first})
    assert [each.size for each in shown] == [(256, 128)] * 4
    assert [each.getpixel((9, 9)) for each in shown] == [pytest.approx((255, 0, 0), abs=3)] * 4
    assert [each.size for each in thumbnails(Figure(figsize=(8, 4)))] == [(256, 128)]


def test_other_arrays_have_none():
    assert (
        thumbnails(np.ones((32, 32)), np.ones((32, 3, 32)), torch.ones(3, 4, 4), np.ones((9, 32, 32))) == []
    )


def test_thumbnails_stay_within_their_allowance():
    noise = np.random.default_rng(0).integers(256, size=(128, 256, 3), dtype=np.uint8)
    html = table_html(trials_of([row(position, noise) for position in range(50)]))
    assert 10 < html.count("<img") < 50 and len(html) < 500_000
