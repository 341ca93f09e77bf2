import base64
import html
import math
import re
from xml.etree import ElementTree

import numpy as np
import pytest

from nbgpu._display.chart import Axis, value_axis
from nbgpu._display.curves import Curves
from nbgpu._display.downsampling import DownsampledSeries
from nbgpu._tracking.history import History
from tests.display.made_up import row, trials_of

SCRIPT = "<script>alert(1)</script>"
FALLING = np.linspace(2, 1, 50)


def logged(values, names=("loss",)):
    history = History()
    history.add(0, [(step, dict.fromkeys(names, value)) for step, value in enumerate(values)])
    return history


def sweep(*histories):
    rows = [row(position, lr=10.0**-position, opt="adam") for position in range(len(histories))]
    return trials_of(rows, dict(enumerate(histories)))


def words(page):
    return " ".join(html.unescape(re.sub("<[^>]+>", " ", page)).split())


def lines(page):
    """The path and the dots of each line in the page's first chart."""
    svg = ElementTree.fromstring(base64.b64decode(re.search(r'base64,([^"]+)', page)[1]))
    return [[path.get("d") for path in line] for line in svg.findall(".//{*}g[@stroke]")]


def axis_for(*values):
    return value_axis([np.array(each, dtype=float) for each in values])


def test_nothing_is_drawn_until_something_is_logged():
    assert (Curves().html(sweep(History())), Curves().text(trials_of([row(0)]))) == ("", [])


def test_a_chart_for_each_metric_and_a_line_for_each_item_labelled_by_what_differs():
    page = Curves().html(sweep(logged([3, 2], ["loss", "acc"]), logged([2, 3])))
    assert words(page) == "loss by step acc by step #0 lr=1 #1 lr=0.1"
    falling, rising = ([int(n) for n in re.findall(r"-?\d+", path)] for path, _ in lines(page))
    assert falling[2] == rising[2] > 0 and falling[3] == -rising[3] > 0
    assert "<svg" not in page  # An untrusted notebook would drop it.


def test_curves_as_text():
    assert Curves().text(sweep(logged([8, 6, 4, 1]), logged([1, math.nan, 8]))) == [
        "#          loss",
        "0  lr=1    █▆▄▁ 1",
        "1  lr=0.1  ▁ █ 8",
    ]


def test_the_users_text_stays_text():
    page = Curves().html(trials_of([row(0, x='"><b>$1$')], {0: logged([1, math.nan], [SCRIPT])}))
    assert "<script" not in page and "mathjax_ignore" in page
    assert words(page) == f'{SCRIPT} by step #0 x="><b>$1$ {SCRIPT} has NaN or inf in #0'


def test_a_line_breaks_where_it_is_not_finite_and_a_lone_point_is_a_dot():
    [(path, dots)] = lines(Curves().html(sweep(logged([1, 2, math.nan, 3, math.inf, 4, 5]))))
    assert (path.count("M"), dots.count("M")) == (2, 2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "values",
    [[0], [5, 5], [1, 1 + 1e-15], [-1.7e308, 1.7e308], [5e-324, 5e-324, 1.7e308], [0, 5e-324], [1.7e308]],
    ids=str,
)
def test_odd_values_are_drawn(values):
    trials = sweep(logged(values))
    [(_, dot)] = lines(Curves().html(trials))
    assert re.fullmatch(r"M\d+ -?\d+h0", dot)
    assert Curves().text(trials)[1].endswith(f" {values[-1]:.5g}")


@pytest.mark.parametrize(
    ("axis", "expected"),
    [
        (Axis(-0.05, 0.65), "0 0.2 0.4 0.6"),
        (Axis(0, 102_000), "0 20k 40k 60k 80k 100k"),
        (Axis(-5.1, -1.9, is_log=True), "1e-05 0.0001 0.001 0.01"),
        (Axis(-1.1, 0.4, is_log=True), "0.1 0.2 0.5 1 2"),
    ],
)
def test_ticks_are_round(axis, expected):
    assert " ".join(axis.ticks().values()) == expected


def test_the_scale_is_logarithmic_where_a_linear_one_would_hide_most_points():
    decay = np.exp(-np.linspace(0, 9, 50))
    assert axis_for(decay).is_log
    assert not any(axis_for(values).is_log for values in (1.01 - decay, FALLING, [*decay, 0]))


@pytest.mark.parametrize("peak", [500, 1e30, -1e6])
def test_a_diverged_run_leaves_the_chart_to_the_others(peak):
    assert axis_for(FALLING, [2, peak]) == axis_for(FALLING)
    page = Curves().html(sweep(logged(FALLING), logged([2, peak])))
    assert words(page).endswith("loss leaves the chart in #1")


def test_the_only_run_that_learns_has_not_diverged():
    assert axis_for([1, 1.1], [1, 0.9], [1, 80]).fractions(np.array([80.0])) < 1


def test_of_many_items_the_running_and_the_longest_are_drawn_and_keep_their_colours():
    rows = [row(position, status="running" if position == 2 else "done") for position in range(101)]
    curves, histories = Curves(), {position: logged([1, 2]) for position in range(100)}

    def legend():
        page = curves.html(trials_of(rows, histories))
        return page, {int(n): swatch for swatch, n in re.findall(r"(<img[^>]+>) <span[^>]+>#(\d+)", page)}

    page, before = legend()
    assert list(before) == [2, *range(81, 100)] and "and 80 other items" in page
    histories[100] = logged([1])
    assert legend()[1] == before
    histories[100] = logged([1, 2])
    _, after = legend()
    assert after.pop(100) == before.pop(81) and after == before


@pytest.mark.parametrize(("items", "metrics"), [(1, 1), (4, 2), (25, 10)])
def test_100_000_noisy_points_stay_small(items, metrics):
    noise = np.random.default_rng(0).random((items, 100_000 // items // metrics)).tolist()
    page = Curves().html(sweep(*(logged(each, "abcdefghij"[:metrics]) for each in noise)))
    assert len(page) < 80_000
    assert ("and 2 more metrics (i, j)" in page) == (metrics == 10)


def test_downsampling_as_the_points_come_keeps_spikes_gaps_and_ends():
    values = np.random.default_rng(0).random(100_000)
    values[[123, 45_678, 70_001]] = 9, -9, math.nan
    history = logged(values[:1])
    downsampled = DownsampledSeries(history.series["loss"])
    for start in range(1, len(values), 3000):
        history.add(0, [(step, {"loss": values[step]}) for step in range(start, min(start + 3000, 100_000))])
        points = downsampled.points()
    few = points.downsampled(50)
    assert len(points.steps) <= 4000 and len(few.steps) <= 103
    assert {0, 123, 45_678, 70_001, 99_999} <= set(few.steps) and np.diff(few.steps).max() < 4100
    np.testing.assert_array_equal(few.values, values[few.steps.astype(int)])


def test_a_line_breaks_where_its_steps_begin_again():
    history = logged([3, 2, 1])
    history.add(0, [(step, {"loss": 2}) for step in range(3)])
    [(path, _)] = lines(Curves().html(sweep(history)))
    assert path.count("M") == 2


def test_points_are_read_once():
    history = logged([1, 2])
    downsampled = DownsampledSeries(history.series["loss"])
    downsampled.points()
    history.series["loss"].values[0] = 7
    history.add(0, [(2, {"loss": 3})])
    assert downsampled.points().values.tolist() == [1, 2, 3]


def test_a_later_attempt_replaces_the_steps_that_it_does_again():
    history = logged([10, 11, 12, 13])
    downsampled = DownsampledSeries(history.series["loss"])
    assert downsampled.points().values.tolist() == [10, 11, 12, 13]
    history.add(1, [(2, {"loss": 22})])
    assert downsampled.points().values.tolist() == [10, 11, 22]
    history.add(2, [(3, {"loss": 33})])
    assert downsampled.points().values.tolist() == [10, 11, 22, 33]
    history.add(3, [(0, {"loss": 40})])
    assert downsampled.points().values.tolist() == [40]


def test_an_item_that_is_run_anew_is_drawn_anew():
    curves = Curves()
    curves.text(sweep(logged([1, 2, 3])))
    assert curves.text(sweep(logged([7])))[1].endswith(" 7")
