import re

import pytest

from nbgpu._display import formatting, panel
from nbgpu._display.views import Progress, Span, WorkerStatus

WORKERS = [WorkerStatus(0, "busy", 0, item=2), WorkerStatus(1, "idle", 1)]


def test_the_time_left_does_not_count_the_start_of_the_workers():
    spans = [Span(0, 60, 70, 0, 1, False), Span(1, 60, 70, 1, 1, True)]
    text = panel.running(Progress(10, 1, 1, 2, 72, WORKERS, spans), ["[item 2] 50%"], "item").text
    assert text.splitlines() == [
        "3 of 10 items, 1 failed, 2 reused, 5.0 s per item, 1 min 12 s elapsed, about 28 s left",
        "worker  device  now     memory  load",
        "     0  GPU 0   item 2",
        "     1  GPU 1   idle",
        "[item 2] 50%",
    ]


def test_an_input_of_unknown_length_has_no_time_left():
    progress = Progress(None, 100, 0, 0, 2, WORKERS, [Span(0, 0, 2, 0, 100, False)])
    assert panel.running(progress, [], "item").lines == ["nbgpu: 100 items, 50 items/s, 2.0 s elapsed"]


def test_the_timeline_shows_a_straggler_a_failure_and_an_idle_worker():
    spans = [Span(0, 2, 10, 0, 1, False), Span(1, 2, 3, 1, 2, False), Span(1, 3, 4, 3, 1, True)]
    progress = Progress(5, 3, 1, 0, 10, [*WORKERS, WorkerStatus(2, "idle", 2)], spans)
    assert panel.summary(progress, "failed", "item").text.splitlines() == [
        "Failed after 10 s, 3 of 5 items done, 1 failed, 2.0 s before the first began",
        "worker  device  items  busy  timeline",
        "     0  GPU 0       1   80%  ........################################",
        "     1  GPU 1       3   20%  ........####xxxx........................",
        "     2  GPU 2       0    0%  ........................................",
        "                             0                                   10 s",
        "                             # done  x failed  . idle",
    ]


def test_a_retry_is_on_the_timeline_but_is_no_item():
    spans = [Span(0, 0, 5, 0, 0, True), Span(0, 5, 10, 0, 1, False)]
    text = panel.summary(Progress(1, 1, 0, 0, 10, WORKERS[:1], spans), "done", "item").text
    assert "GPU 0       1  100%  " + "r" * 20 + "#" * 20 in text and "# done  r retried  . idle" in text


@pytest.mark.parametrize(
    ("seconds", "ticks"),
    [
        (9.5, "0 s,2 s,4 s,6 s,8 s"),
        (1.2, "0 ms,500 ms,1000 ms"),
        (1500, "0 min,5 min,10 min,15 min,20 min,25 min"),
    ],
)
def test_the_timeline_has_an_axis_of_round_times(seconds, ticks):
    progress = Progress(1, 1, 0, 0, seconds, WORKERS, [Span(0, 0, seconds, 0, 1, False)])
    assert re.findall(
        r"&nbsp;<[^>]*>(\d+ \w+)<", panel.summary(progress, "done", "item").html
    ) == ticks.split(",")


def test_a_quick_call_on_a_cold_pool_has_no_timeline():
    progress = Progress(2, 1, 1, 0, 4, WORKERS, [Span(0, 3.9, 3.91, 0, 1, False), Span(1, 4, 4, 1, 1, True)])
    text = panel.summary(progress, "failed", "item").text
    assert text == "Ended after 4.0 s, 1 of 2 items done, 1 failed, 3.9 s before the first began"


def test_a_long_call_leaves_a_small_summary_with_its_failure_in_sight():
    spans = [Span(0, i, i + 1, i, 1, i == 2500) for i in range(5000)]
    html = panel.summary(Progress(5000, 4999, 1, 0, 5000, WORKERS, spans), "done", "item").html
    assert len(html) < 25_000
    assert html.count(formatting.RED) == 2  # once in the legend


def test_a_bars_text_stays_text():
    html = panel.running(None, ["<script>"], "item").html
    assert "&lt;script&gt;" in html and "<script" not in html


@pytest.mark.parametrize(
    ("seconds", "words"),
    [(0.0012, "1.2 ms"), (0.9996, "1.0 s"), (9.96, "10 s"), (59.7, "1 min 00 s"), (7380, "2 h 03 min")],
)
def test_durations(seconds, words):
    assert formatting.duration(seconds) == words
