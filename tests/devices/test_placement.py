import os

import pytest

from nbgpu._devices import placement
from nbgpu._devices.cuda.inventory import Gpu
from nbgpu._devices.placement import place, thread_variables, usable_cores
from nbgpu._util.errors import OptionError

GPUS = [Gpu(index, f"GPU-{index}", "Fake GPU", 2**30) for index in range(3)]


@pytest.fixture(autouse=True)
def sixteen_cores(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    monkeypatch.setattr(placement, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(placement, "_OWN_CGROUPS", tmp_path / "own")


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
    assert place(GPUS, processes, gpus, per_gpu) == [GPUS[index] for index in expected]


def test_a_gpu_is_chosen_by_its_index_not_its_position():
    assert place(GPUS[1:], None, [1], None) == [GPUS[1]]


def test_cpu_workers():
    assert place([], None, None, None) == place(GPUS, None, [], None) == [None] * 8
    assert place([], 12, None, None) == [None] * 12
    assert place([], None, None, 3) == [None] * 3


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
