from nbgpu._engine.scheduler import End, Fail, Policy, Run, Scheduler, Stop

ONE_BY_ONE = Policy(batched=False)


def with_workers(count):
    scheduler = Scheduler()
    for worker in range(count):
        scheduler.ready(worker)
    return scheduler


def end_batch(scheduler, worker):
    scheduler.finished(worker)
    scheduler.ready(worker)
    return scheduler.instructions()


def test_a_parked_item_keeps_its_call_open_and_runs_only_once_it_is_let_go():
    scheduler = Scheduler()
    scheduler.ready(0)
    scheduler.open(1, [0], Policy())
    assert scheduler.instructions() == [Run(0, 1, [0])]
    scheduler.park(0, 0), scheduler.finished(0), scheduler.ready(0)
    assert scheduler.instructions() == []
    scheduler.unpark(1, 0)
    assert scheduler.instructions() == [Run(0, 1, [0])]
    scheduler.park(0, 0), scheduler.finished(0)
    scheduler.stop(1, interrupt=True)
    assert scheduler.instructions() == [End(1)]


def test_each_item_goes_to_the_worker_that_is_free_first_and_calls_keep_their_order():
    scheduler = with_workers(2)
    scheduler.open(1, range(3), ONE_BY_ONE)
    scheduler.open(2, [0], ONE_BY_ONE)
    assert scheduler.instructions() == [Run(0, 1, [0]), Run(1, 1, [1])]
    scheduler.succeeded(1, [1], 1.0)
    assert end_batch(scheduler, 1) == [Run(1, 1, [2])]
    scheduler.succeeded(1, [2], 1.0)
    assert end_batch(scheduler, 1) == [Run(1, 2, [0])]


def test_a_call_without_items_ends_without_a_worker():
    scheduler = Scheduler()
    scheduler.open(1, [], Policy())
    assert scheduler.instructions() == [End(1)]


def test_a_failure_stops_the_call_which_ends_with_its_last_running_item():
    scheduler = with_workers(2)
    scheduler.open(1, range(9), ONE_BY_ONE)
    scheduler.instructions()
    scheduler.failed(0, 0)
    assert end_batch(scheduler, 0) == [Fail(1, 0), Stop(0, False), Stop(1, False)]
    scheduler.succeeded(1, [1], 1.0)
    assert end_batch(scheduler, 1) == [End(1)]


def test_a_failure_spares_the_worker_of_an_earlier_item_and_an_interrupt_does_not():
    scheduler = with_workers(3)
    scheduler.open(1, range(9), ONE_BY_ONE)
    scheduler.instructions()
    scheduler.failed(1, 1)
    assert end_batch(scheduler, 1) == [Fail(1, 1), Stop(1, False), Stop(2, False)]
    scheduler.stop(1, interrupt=True)
    assert scheduler.instructions() == [Stop(0, True), Stop(2, True)]


def test_a_call_that_waits_for_one_worker_leaves_the_others_to_later_calls():
    scheduler = with_workers(1)
    scheduler.open(1, [0], Policy(pins={0: 5}))
    scheduler.open(2, [0], ONE_BY_ONE)
    assert scheduler.instructions() == [Run(0, 2, [0])]
    scheduler.ready(5)
    assert scheduler.instructions() == [Run(5, 1, [0])]


def test_many_workers_lost_at_once_before_they_began_are_no_items_fault():
    scheduler = with_workers(8)
    scheduler.open(1, range(8), Policy())
    scheduler.instructions()
    assert [scheduler.culprit(worker, None) for worker in range(8)] == [None] * 8


def test_an_item_that_no_worker_lives_to_begin_is_blamed_in_the_end():
    scheduler = with_workers(1)
    scheduler.open(1, [7], Policy())
    assert scheduler.instructions() == [Run(0, 1, [7])]
    for _ in range(2):
        assert scheduler.culprit(0, None) is None
        assert end_batch(scheduler, 0) == [Run(0, 1, [7])]
    assert scheduler.culprit(0, None) == 7
