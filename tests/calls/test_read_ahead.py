"""How far a feed goes ahead of the work."""

import pytest

from nbgpu._calls.feed import room_ahead


@pytest.mark.parametrize(("workers", "held", "room"), [(2, 0, 4), (2, 3, 1), (2, 4, 0), (8, 4, 12)])
def test_each_worker_has_one_item_to_run_and_one_that_waits(workers, held, room):
    assert room_ahead(workers, held) == room


def test_there_is_no_room_while_more_are_held_than_the_present_limit():
    assert room_ahead(2, 100) == 0


@pytest.mark.parametrize(("held", "room"), [(0, 128), (95, 33), (96, 0), (127, 0)])
def test_light_items_are_added_in_runs_of_over_a_quarter_of_their_limit(held, room):
    assert room_ahead(2, held, most_light=128) == room


def test_light_items_keep_every_worker_of_a_large_pool_busy():
    assert room_ahead(200, 0, most_light=128) == 400
