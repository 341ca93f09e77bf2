import heapq

import pytest

from nbgpu._engine.tuner import Tuner

GIB = 2**30


def levels(tuner, seconds_at, *, peak=0, total=80 * GIB, backlog=10_000, load=None, rounds=5):
    """The level after each decision, where an item takes `seconds_at(level)`."""
    seen = []
    for _ in range(rounds):
        while not tuner.has_sample:
            tuner.observe(1, seconds_at(tuner.level), peak)
        tuner.decide(backlog, None if total is None else total - tuner.level * peak, load)
        seen.append(tuner.level)
    return seen


def simulate(count, seconds_at, load, start=3.0):
    """The seconds that a call takes from one warm worker on a GPU with 16 cores, and the levels on the way.

    An item takes `seconds_at(workers at work)`, and a new worker takes none for `start` seconds.
    """
    tuner, seen, warm, now = Tuner(1, 16), [1], set(), 0.0
    events = [(0.0, 0, 0.0)]  # when a worker is free, and how long its item took
    while count or any(seconds for *_, seconds in events):
        now, worker, seconds = heapq.heappop(events)
        if seconds and warm.issuperset(range(tuner.level)) and len(events) < tuner.level:
            tuner.observe(1, seconds, 0)
        if seconds:
            warm.add(worker)
        if tuner.has_sample:
            tuner.decide(count, 80 * GIB, load)
            for new in range(seen[-1], tuner.level):
                heapq.heappush(events, (now + start, new, 0.0))
            seen += [tuner.level] * (tuner.level != seen[-1])
        if count and worker < tuner.level:
            count -= 1
            seconds = seconds_at(1 + sum(1 for *_, other in events if other))
            heapq.heappush(events, (now + seconds, worker, seconds))
    return now, seen


def test_a_sweep_of_small_trainings_waits_for_one_start_of_workers():
    seconds, seen = simulate(48, lambda workers: 0.7, load=0.05)
    assert seen == [1, 16] and seconds < 0.2 * 48 * 0.7


@pytest.mark.parametrize(("load", "tried"), [(1.0, 4), (None, 4), (0.0, 16)])
def test_items_that_fill_the_gpu_end_with_one_worker_whatever_the_load_says(load, tried):
    seconds, seen = simulate(200, lambda workers: 0.2 * workers, load)
    assert seen == [1, tried, 1] and seconds < 1.15 * 200 * 0.2


def test_a_high_load_does_not_keep_it_from_growing():
    assert simulate(500, lambda workers: 0.7, load=1.0)[1] == [1, 4, 16]


def test_it_gives_up_the_workers_that_a_low_load_promised_too_much_of():
    assert simulate(500, lambda workers: max(1.0, workers / 2), load=0.1)[1] == [1, 16, 4]


@pytest.mark.parametrize(("count", "expected"), [(8, [1]), (20, [1, 5])])
def test_an_idle_gpu_gets_few_workers_for_a_short_call(count, expected):
    assert simulate(count, lambda workers: 0.3, load=0.05)[1] == expected


@pytest.mark.parametrize(("peak", "expected"), [(1, 7), (7, 1)])
def test_an_idle_gpu_gets_only_the_workers_that_fit_in_memory(peak, expected):
    seen = levels(Tuner(1, 16), lambda level: 1.0, peak=peak * GIB, total=16 * GIB, load=0.05, rounds=1)
    assert seen == [expected]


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
    tuner.reset()
    assert levels(tuner, lambda level: 1.0, rounds=1) == [4]
