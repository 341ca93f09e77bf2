"""How many workers a pool's first call begins with."""

import pytest

from nbgpu._engine.outlook import Outlook


@pytest.mark.parametrize(
    ("items", "reads_data", "gpus", "cores", "workers"),
    [
        (None, False, 1, 16, 8),
        (5, False, 1, 16, 5),
        (28, False, 1, 16, 7),
        (1000, False, 1, 2, 2),
        (1000, False, 2, 32, 16),
        (96, True, 1, 16, 16),
        (54, True, 1, 16, 14),
    ],
)
def test_the_first_wave(items, reads_data, gpus, cores, workers):
    assert Outlook(items, reads_data, context=None).workers(gpus, cores) == workers
