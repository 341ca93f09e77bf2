import os
import sys
from types import SimpleNamespace

import pytest

from nbgpu._devices.cuda import driver
from nbgpu._devices.cuda.inventory import Gpu
from nbgpu._devices.placement import gpu_for_results, gpu_of_variables, place, thread_variables, usable_cores
from nbgpu._util import cgroups
from nbgpu._util.errors import OptionError

GPUS = [Gpu(index, f"GPU-{index}", "Fake GPU", 2**30) for index in range(3)]
FOUR = [*GPUS, Gpu(3, "GPU-3", "Fake GPU", 2**30)]
SLICES = [Gpu(index, f"MIG-{index}", "Fake GPU MIG 1g.4gb", 2**30) for index in range(2)]


@pytest.fixture(autouse=True)
def sixteen_cores(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    monkeypatch.setattr(driver, "library", lambda: None)
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_OWN", tmp_path / "own")


@pytest.mark.parametrize(
    ("processes", "gpus", "per_gpu", "expected"),
    [
        (None, None, None, [0, 1, 2]),
        (2, None, None, [0, 1]),
        (5, None, None, [0, 1, 2, 0, 1]),
        (None, [2, 0], None, [2, 0]),
        (None, range(2), 2, [0, 1, 0, 1]),
        (2, [1], 2, [1, 1]),
    ],
)
def test_workers_take_the_gpus_in_turn(processes, gpus, per_gpu, expected):
    assert place(GPUS, processes, gpus, per_gpu) == [(GPUS[index],) for index in expected]


def test_a_gpu_is_chosen_by_its_index_not_its_position():
    assert place(GPUS[1:], None, [1], None) == [(GPUS[1],)]


def test_cpu_workers():
    assert place([], None, None, None) == place(GPUS, None, [], None) == [()] * 8
    assert place([], 12, None, None) == [()] * 12
    assert place([], None, None, 3) == [()] * 3
    assert place([], 2, None, None, 2) == [()] * 2


@pytest.mark.parametrize(
    ("available", "processes", "gpus", "per_gpu", "message"),
    [
        (GPUS, 0, None, None, "processes .* at least 1, not 0"),
        (GPUS, 1.5, None, None, "whole number"),
        (GPUS, True, None, None, "whole number"),
        (GPUS, None, None, "2", "per_gpu .* not '2'"),
        (GPUS, None, [3], None, r"no GPU 3.*0 \(Fake GPU\), 1"),
        (GPUS, None, [-1], None, "no GPU -1"),
        (GPUS, None, [1, 1], None, "listed twice"),
        (GPUS, None, 2, None, "must list GPU indices"),
        (GPUS, None, "0,1", None, "must list GPU indices"),
        (GPUS, 4, None, 2, "makes 6 workers, but processes=4"),
        (GPUS, None, [], 2, "no meaning for CPU workers"),
        ([], None, [0], None, "sees no GPU"),
    ],
)
def test_wrong_values_are_explained(available, processes, gpus, per_gpu, message):
    with pytest.raises(OptionError, match=message):
        place(available, processes, gpus, per_gpu)


@pytest.mark.parametrize(
    ("available", "processes", "gpus", "per_gpu", "size", "expected"),
    [
        (FOUR, None, None, None, 2, [(0, 1), (2, 3)]),
        (FOUR, None, None, None, 4, [(0, 1, 2, 3)]),
        (FOUR, 3, None, None, 2, [(0, 1), (2, 3), (0, 1)]),
        (FOUR, None, [3, 1], None, 2, [(3, 1)]),
        (FOUR, None, None, 2, 2, [(0, 1), (2, 3), (0, 1), (2, 3)]),
        (FOUR, 1, None, None, 3, [(0, 1, 2)]),
        (SLICES, None, None, None, 1, [(0,), (1,)]),
    ],
)
def test_workers_take_groups_of_gpus_in_turn(available, processes, gpus, per_gpu, size, expected):
    assignments = place(available, processes, gpus, per_gpu, size)
    assert [tuple(gpu.index for gpu in assignment) for assignment in assignments] == expected


@pytest.mark.parametrize(
    ("available", "processes", "gpus", "per_gpu", "size", "message"),
    [
        (FOUR, None, None, None, 0, "gpus_per_worker .* at least 1, not 0"),
        (FOUR, None, None, None, "2", "gpus_per_worker .* not '2'"),
        (FOUR, 1, None, None, 5, "is 5, but the pool has only GPUs 0,1,2,3. Lower it to 4"),
        (FOUR, None, [2], None, 2, "is 2, but the pool has only GPU 2. Lower it to 1"),
        (GPUS, None, None, None, 2, "does not divide the pool's 3 GPUs .* --gpus 0,1.$"),
        (GPUS, 2, None, None, 2, "does not divide"),
        (FOUR, 1, [3, 2, 1], None, 2, "does not divide .* --gpus 3,2.$"),
        (FOUR, 8, None, 2, 2, "with gpus_per_worker=2 makes 4 workers, but processes=8"),
        (FOUR, None, [], None, 2, "gpus_per_worker has no meaning for CPU workers"),
        (SLICES, None, None, None, 2, "only one MIG instance"),
    ],
)
def test_groups_that_do_not_fit_are_explained(available, processes, gpus, per_gpu, size, message):
    with pytest.raises(OptionError, match=message):
        place(available, processes, gpus, per_gpu, size)


@pytest.mark.parametrize(
    ("pool", "current", "contexts", "expected"),
    [
        ([1, 0], None, [], 0),
        ([2, 1], None, [], 2),
        ([2, 1], 0, [2], 2),  # Earlier results have started torch's CUDA.
        ([2, 1], 0, [0, 2], 0),
        ([2], 1, [], 1),
        ([0, 1], 1, [1], 1),
        ([], None, [], 0),
    ],
)
def test_results_avoid_a_gpu_that_nothing_else_uses(monkeypatch, pool, current, contexts, expected):
    cuda = SimpleNamespace(is_initialized=lambda: current is not None, current_device=lambda: current)
    torch = SimpleNamespace(cuda=cuda, _C=SimpleNamespace(_cuda_hasPrimaryContext=contexts.__contains__))
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    monkeypatch.setattr(driver, "devices_in_use", lambda: None if current is None else GPUS)
    assert gpu_for_results(GPUS, place(GPUS, None, pool, None)) == GPUS[expected]


@pytest.mark.parametrize(
    ("named", "holding", "expected"),
    [
        (set(), set(), None),
        ({2}, set(), 2),
        (set(), {2}, 2),
        ({2}, {0, 1}, 2),
        ({0, 1, 2}, set(), 1),
        (set(), {0, 2}, 0),
        ({9}, {2}, 2),
        ({9}, set(), None),
    ],
)
def test_variables_point_at_the_gpu_that_they_name_or_else_lie_on(monkeypatch, named, holding, expected):
    monkeypatch.setattr("nbgpu._devices.cuda.libraries.current_gpu", lambda: 1)
    assert gpu_of_variables(GPUS, named, holding) == (None if expected is None else GPUS[expected])


def test_results_land_only_where_the_notebook_can_use_them(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    monkeypatch.setattr(driver, "devices_in_use", lambda: GPUS[:2])
    assert [gpu_for_results(GPUS, [(gpu,)]) for gpu in GPUS] == [GPUS[0], GPUS[1], GPUS[0]]
    assert gpu_for_results(GPUS[1:], [(GPUS[1],)]) is None
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace())
    assert gpu_for_results(GPUS, [(GPUS[1],)]) == GPUS[0]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 16),
        ({"own": "0::/", "cpu.max": "max 100000"}, 16),
        ({"own": "0::/", "cpu.max": "50000 100000"}, 1),
        ({"own": "0::/", "cpu.max": "6400000 100000"}, 16),
        ({"own": "0::/job/step", "job/cpu.max": "250000 100000", "job/step/cpu.max": "800000 100000"}, 3),
        ({"own": "3:cpu,cpuacct:/pod", "cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"}, 4),
        ({"own": "3:cpu,cpuacct:/", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 16),
    ],
)
def test_a_cgroup_quota_limits_the_cores(tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores() == expected


def test_workers_share_the_cores():
    assert set(thread_variables(5, {}).values()) == {"3"}
    assert thread_variables(40, {})["OMP_NUM_THREADS"] == "1"


def test_the_users_thread_counts_stand():
    assert "MKL_NUM_THREADS" not in thread_variables(4, {"MKL_NUM_THREADS": "7"})
    assert thread_variables(4, {"OMP_NUM_THREADS": "7"})["MKL_NUM_THREADS"] == "7"
