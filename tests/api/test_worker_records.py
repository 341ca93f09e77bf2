import pickle

import pytest

import nbgpu
from nbgpu._display.views import WorkerStatus


@pytest.mark.parametrize("record", [nbgpu.WorkerInfo(0, 4, 3), WorkerStatus(0, "idle", 3)])
def test_a_record_that_was_made_or_pickled_with_one_gpu_lists_it(record):
    assert record.gpus == (3,)
    del vars(record)["gpus"]
    assert pickle.loads(pickle.dumps(record)).gpus == (3,)
