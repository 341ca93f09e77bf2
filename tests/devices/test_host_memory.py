from types import SimpleNamespace

import psutil
import pytest

from nbgpu._devices import host_memory
from nbgpu._util import cgroups

V1_UNLIMITED = "9223372036854771712"


@pytest.mark.parametrize(
    ("files", "total", "available"),
    [
        ({}, 1000, 800),
        ({"own": "0::/", "memory.max": "max", "memory.current": "900"}, 1000, 800),
        ({"own": "0::/", "memory.max": "400"}, 400, 400),
        ({"own": "0::/", "memory.max": "400", "memory.current": "500"}, 400, 0),
        ({"own": "0::/", "memory.max": "950", "memory.current": "10"}, 950, 800),
        (
            {
                "own": "0::/job/step",
                "job/step/memory.max": "600",
                "job/memory.max": "400",
                "job/memory.current": "300",
                "job/memory.stat": "anon 100\nshmem 50\nactive_file 30\ninactive_file 120",
            },
            400,
            250,
        ),
        ({"own": "4:memory:/", "memory/memory.limit_in_bytes": V1_UNLIMITED}, 1000, 800),
        (
            {
                "own": "5:cpu:/other\n4:memory:/docker/unseen\n0::/",
                "memory/other/memory.limit_in_bytes": "1",
                "memory/memory.limit_in_bytes": "400",
                "memory/memory.usage_in_bytes": "300",
                "memory/memory.stat": "inactive_file 5\ntotal_inactive_file 100",
            },
            400,
            200,
        ),
    ],
)
def test_a_cgroup_limits_the_memory(monkeypatch, tmp_path, files, total, available):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=1000, available=800))
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_OWN", tmp_path / "own")
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (host_memory.total(), host_memory.available()) == (total, available)
