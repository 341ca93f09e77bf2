import itertools

import pytest

from nbgpu._transfer.memory.gpu_map import GpuUse, for_worker, usual_places

PAIRS = [(0, 1), (2, 3)]


def targets(assignments, holding, named=(), own=None):
    own = range(len(assignments[0])) if own is None else own
    found = for_worker(own, usual_places(assignments, range(4)), GpuUse(frozenset(holding), frozenset(named)))
    return [found.target(gpu) for gpu in (*holding, *named)]


@pytest.mark.parametrize(
    ("assignments", "holding", "named", "expected"),
    [
        ([()], [0, 1], [2], [None, None, None]),
        ([(0,), (1,)], [0, 1], [2], [0, 0, 0]),
        ([(0,), (1,)], [1], [], [0]),
        (PAIRS, [0, 1], [], [0, 1]),
        (PAIRS, [2, 3], [], [0, 1]),
        (PAIRS, [1], [], [1]),
        (PAIRS, [0, 2], [], [0, 1]),
        (PAIRS, [0], [2], [0, 1]),
        (PAIRS, [0], [1, 2, 3], [0, 1, 0, 1]),
        (PAIRS, [1, 3], [0], [1, 0, 0]),
        (PAIRS, [0, 1, 2], [3], [0, 0, 0, 0]),
        ([(2, 1)], [1, 2], [], [1, 0]),
        ([(2, 3)], [0, 1], [], [0, 1]),
    ],
)
def test_where_the_notebooks_gpus_go(assignments, holding, named, expected):
    assert targets(assignments, holding, named) == expected


def test_a_rank_of_spawn_gets_everything_on_its_own_gpu():
    assert targets([(0,), (1,), (2,)], [0, 1], own=[2]) == [2, 2]


def test_any_split_is_kept_if_it_fits_and_stays_on_its_cards_in_a_worker_that_has_them():
    for size in (2, 3, 4):
        for assignment, count in itertools.product(
            itertools.permutations(range(4), size), range(1, size + 1)
        ):
            for holding in itertools.combinations(range(4), count):
                found = targets([assignment], holding)
                assert len(set(found) & set(range(size))) == count
                if set(holding) <= set(assignment):
                    assert tuple(assignment[place] for place in found) == holding
