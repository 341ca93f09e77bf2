import pytest

from nbgpu._scheduler.tuner import Tuner

GIB = 2**30


def levels(tuner, seconds_at, *, peak=0, total=80 * GIB, backlog=10_000, rounds=5):
    """The level after each decision, where an item takes `seconds_at(level)`."""
    seen = []
    for _ in range(rounds):
        while not tuner.has_sample:
            tuner.observe(1, seconds_at(tuner.level), peak)
        tuner.decide(backlog, None if total is None else total - tuner.level * peak)
        seen.append(tuner.level)
    return seen


def test_it_grows_to_its_limit_while_workers_do_not_slow_each_other():
    assert levels(Tuner(1, 12), lambda level: 1.0) == [4, 12, 12, 12, 12]


def test_it_goes_back_and_stays_when_one_worker_fills_the_gpu():
    assert levels(Tuner(1, 16), lambda level: float(level)) == [4, 1, 1, 1, 1]


def test_it_takes_smaller_steps_when_the_gain_falls_off():
    assert levels(Tuner(2, 16), lambda level: max(1.0, level / 2)) == [4, 8, 4, 4, 4]


@pytest.mark.parametrize(("peak", "expected"), [(1, 4), (4, 2), (7, 1)])
def test_it_adds_only_workers_that_fit_in_memory(peak, expected):
    assert levels(Tuner(1, 16), lambda level: 1.0, peak=peak * GIB, total=16 * GIB, rounds=1) == [expected]


def test_it_adds_none_where_the_free_memory_is_unknown():
    assert levels(Tuner(1, 16), lambda level: 1.0, total=None, rounds=2) == [1, 1]


@pytest.mark.parametrize(("seconds", "backlog", "expected"), [(0.01, 100, 1), (60, 6, 3), (60, 0, 1)])
def test_it_adds_no_more_than_the_work_left_is_worth(seconds, backlog, expected):
    assert levels(Tuner(2, 16), lambda level: seconds, backlog=backlog, rounds=1) == [expected]


def test_a_sample_needs_an_item_and_some_time_for_each_worker():
    few, brief = Tuner(2, 16), Tuner(2, 16)
    few.observe(1, 100.0, 0)
    brief.observe(100, 0.4, 0)
    assert (few.has_sample, brief.has_sample) == (False, False)
    few.observe(1, 100.0, 0)
    brief.observe(100, 0.4, 0)
    assert (few.has_sample, brief.has_sample) == (True, True)


def test_it_stays_below_a_worker_that_cannot_start():
    tuner = Tuner(2, 4)
    levels(tuner, lambda level: 1.0)
    tuner.cannot_start(5)
    tuner.cannot_start(7)
    assert levels(tuner, lambda level: 1.0, rounds=2) == [2, 2]


def test_running_out_of_memory_halves_it_until_the_pool_has_rested():
    tuner = Tuner(1, 4)
    levels(tuner, lambda level: 1.0)
    tuner.ran_out_of_memory()
    assert levels(tuner, lambda level: 1.0, rounds=2) == [2, 2]
    tuner.ran_out_of_memory()
    tuner.ran_out_of_memory()
    assert tuner.level == 1
    tuner.rest()
    assert levels(tuner, lambda level: 1.0, rounds=1) == [4]
