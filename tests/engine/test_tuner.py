"""The tuner, on a made-up machine with a clock of its own."""

import pytest

from nbgpu._engine.tuner import Situation, Tuner

TICK = 0.01


class Machine:
    """Runs calls as a pool does. Alone, an item takes `seconds`, of which the share `load` is the GPU's.

    Each further worker on a full GPU loses a little. A new one needs `start` seconds.
    """

    def __init__(self, seconds, load, *, gpus=1, most=16, start=1.0, shown=lambda load: load):
        self.seconds, self.load, self.gpus, self.most = seconds, load, gpus, most
        self.start, self.shown = start, shown
        self.tuner, self.ready_at, self.now = Tuner(gpus), [0.0] * gpus, 0.0

    def call(self, items, wave=0):
        """Gives the speed-up over one worker, and the numbers of workers on the way."""
        tuner, began, pending, running, warm = self.tuner, self.now, items, {}, set()
        tuner.begin(len(self.ready_at), wave)
        counts, steady, latest, plain = [tuner.count], (0, 0.0), 0.0, 0.0
        while pending or running:
            self.ready_at += [self.now + self.start] * (tuner.count - len(self.ready_at))
            ready = {worker for worker in range(tuner.count) if self.ready_at[worker] <= self.now}
            for worker in sorted(ready - running.keys())[:pending]:
                running[worker] = self.now, self.seconds_of(items - pending)
                plain, pending = plain + running[worker][1], pending - 1
            if not (ready <= warm and running.keys() == ready):
                steady = 0, 0.0
            elif steady[0] != len(ready):
                steady = len(ready), self.now
            demand = len(running) * self.load / self.gpus
            speed = 1 / max(demand * (1.08 if len(running) > self.gpus else 1), 1)
            self.now += TICK
            for worker, (since, left) in list(running.items()):
                running[worker] = since, left - TICK * speed
                if running[worker][1] < 1e-9:
                    del running[worker]
                    warm.add(worker)
                    latest = self.now - since
                    if steady[0] and since >= steady[1]:
                        tuner.observe(steady[0], 1, latest)
            if round(self.now / TICK) % 10 == 0 and pending + len(running):
                is_steady = bool(steady[0]) and self.now > steady[1] + 0.4
                longest = max([latest, *(self.now - since for since, _ in running.values())])
                load = self.shown(min(demand, 1)) if is_steady else None
                left = pending + len(running)
                tuner.decide(Situation(left, left, longest, is_steady, load, len(self.ready_at), self.most))
                counts += [tuner.count] * (tuner.count != counts[-1])
        return plain / (self.now - began), counts

    def seconds_of(self, index):
        return self.seconds(index) if callable(self.seconds) else self.seconds


def test_five_long_folds_run_side_by_side():
    gain, counts = Machine(30, 0.1).call(5)
    assert counts[-1] == 5 and gain > 4.5


def test_long_folds_gain_after_the_same_cell_was_tried_with_short_ones():
    machine = Machine(0.1, 0.1)
    assert machine.call(5)[1] == [1]
    machine.seconds = 30
    assert machine.call(5)[0] > 4.5


def test_many_short_calls_of_the_same_work_gain_in_the_end():
    machine = Machine(0.1, 0.1)
    gains = [machine.call(12)[0] for _ in range(30)]
    assert gains[0] < 1.1 and gains[-1] > 3


def test_a_dozen_items_get_workers_for_two_even_turns():
    machine = Machine(0.7, 0.5)
    assert machine.call(12)[1] == [1, 6]


def test_a_call_that_comes_with_a_wave_has_it_at_once_and_gives_it_back_if_it_is_of_no_use():
    assert Machine(0.7, 0.1).call(28, wave=7)[1] == [1, 7]
    counts = Machine(0.04, 0.97).call(250, wave=8)[1]
    assert counts[1] == 8 and counts[-1] == 1


def test_calls_that_are_each_too_short_for_a_trial_of_one_worker_get_one_together():
    machine = Machine(0.04, 0.97, start=0)
    assert [machine.call(100, wave=8)[1], machine.call(100)[1], machine.call(100)[1]] == [[1, 8], [8, 1], [1]]


@pytest.mark.parametrize(("left", "warming", "grows"), [(8, 0, False), (24, 0, True), (24, 2, False)])
def test_a_warm_pool_gets_no_worker_that_would_be_the_last_to_finish(left, warming, grows):
    tuner = Tuner(1)
    tuner.count = 5
    tuner.begin(5)
    tuner.decide(Situation(left, left, 0.7, False, None, 5, 16, warming))
    assert (tuner.count > 5) == grows


def test_a_short_call_starts_no_worker():
    assert Machine(0.1, 0.1).call(12)[1] == [1]


def test_a_loop_of_seconds_waits_for_one_start_and_the_next_call_for_none():
    machine = Machine(0.12, 0.07)
    first, counts = machine.call(64)
    assert len(counts) == 2 and first > 2.5
    again, later = machine.call(64)
    assert later == counts[-1:] and again > 6


@pytest.mark.parametrize(("load", "most"), [(0.3, 6), (0.5, 4), (0.8, 2)])
def test_it_adds_about_as_many_as_fill_the_gpu(load, most):
    gain, counts = Machine(0.05, load).call(1000)
    assert max(counts) <= most and gain > 0.85 / load / 1.08


def test_a_short_loop_that_fills_the_gpu_keeps_its_one_worker():
    machine = Machine(0.04, 0.97)
    assert [machine.call(120)[1] for _ in range(2)] == [[1], [1]]


@pytest.mark.parametrize("shown", [1.0, None, 0.0])
@pytest.mark.parametrize("seconds", [0.2, 0.8])
def test_items_that_fill_the_gpu_end_with_one_worker_whatever_the_load_says(seconds, shown):
    machine = Machine(seconds, 1, shown=lambda load: shown)
    gain, counts = machine.call(int(28 / seconds))
    assert counts[-1] == 1 < max(counts) and gain > 0.93


@pytest.mark.parametrize("shown", [1.0, None])
def test_a_load_that_misleads_or_is_missing_does_not_keep_it_from_growing(shown):
    gain, counts = Machine(0.2, 0.05, shown=lambda load: shown).call(3000)
    assert counts[-1] == 16 and gain > 10


def test_it_gives_back_the_workers_that_a_few_can_replace():
    counts = Machine(0.1, 0.5, shown=lambda load: 0.0).call(600)[1]
    assert max(counts) == 16 and counts[-1] <= 4


def test_items_that_grow_longer_do_not_pass_for_workers_that_slow_each_other():
    gain, counts = Machine(lambda index: 0.02 if index < 60 else 0.4, 0.1).call(1000)
    assert counts[-1] >= 8 and gain > 5


def test_it_tries_again_in_a_long_call():
    machine = Machine(0.1, 1, shown=lambda load: None)
    assert machine.call(200)[1][-1] == 1
    machine.load = 0.1
    assert machine.call(2000)[1][-1] > 4


@pytest.mark.parametrize("gpus", [2, 8])
def test_each_further_gpu_gains_again(gpus):
    one = Machine(0.2, 0.25, most=4).call(3000)[0]
    several, counts = Machine(0.2, 0.25, gpus=gpus, most=4 * gpus).call(3000)
    assert counts[0] == gpus and counts[-1] == 4 * gpus and several > 0.85 * gpus * one


def test_where_the_best_number_no_longer_fits_it_takes_as_many_as_do():
    machine = Machine(0.1, 0.1)
    assert machine.call(500)[1][-1] > 8
    machine.tuner.count, machine.most = 1, 5
    gain, counts = machine.call(200)
    assert counts == [1, 5] and gain > 4


def test_a_limit_holds_until_the_next_call():
    tuner, situation = Tuner(1), Situation(100, 100, 10.0, False, None, 1, 16)
    tuner.limit(3)
    tuner.decide(situation)
    assert tuner.count == 3
    tuner.begin(3)
    tuner.decide(situation)
    assert tuner.count > 8
