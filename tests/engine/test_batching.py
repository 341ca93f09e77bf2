from nbgpu._engine.scheduler import Batching

PLENTY = 1_000_000


def sizes(seconds_per_item, rounds, batching=None):
    batching, seen = batching or Batching(), []
    for _ in range(rounds):
        seen.append(batching.size(PLENTY, 2))
        batching.observe(seen[-1], seen[-1] * seconds_per_item)
    return seen


def warmed_up():
    batching = Batching()
    sizes(2**-20, 5, batching)
    return batching


def test_batches_of_quick_items_grow_step_by_step_to_a_limit():
    assert sizes(2**-20, 5) == [1, 16, 256, 4096, 4096]


def test_a_batch_takes_about_twenty_milliseconds():
    assert sizes(2**-10, 4) == [1, 16, 20, 20]


def test_slow_items_go_one_by_one():
    assert sizes(0.5, 3) == [1, 1, 1]


def test_items_that_take_no_measurable_time_are_quick_ones():
    assert sizes(0.0, 3) == [1, 16, 256]


def test_one_slow_item_counts_at_once():
    batching = warmed_up()
    batching.observe(1, 5.0)
    assert batching.size(PLENTY, 2) == 1


def test_one_quick_item_among_slow_ones_proves_little():
    batching = Batching()
    batching.observe(1, 5.0)
    batching.observe(1, 1e-6)
    assert batching.size(PLENTY, 2) == 1


def test_after_items_were_handed_back_it_starts_with_one():
    batching = warmed_up()
    batching.start_over()
    assert sizes(2**-20, 2, batching) == [1, 16]


def test_the_last_items_are_shared_among_the_workers():
    batching = warmed_up()
    assert [batching.size(pending, 4) for pending in (400, 8, 3, 1)] == [100, 2, 1, 1]
    batching.observe(16, 16 * 2**-10)
    assert batching.size(80, 4) == 10
