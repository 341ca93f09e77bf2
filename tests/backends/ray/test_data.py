"""What crosses the network. The notebook is on the head node, and two of three workers are on the other."""

import contextlib
from pathlib import Path

import psutil
import pytest

from tests.kernel import wait_until

SIZE = 48 << 20


def crossings(notebook, cell):
    """How often SIZE bytes were sent. Nothing else uses this network."""
    before = psutil.net_io_counters().bytes_sent
    notebook.run(cell)
    return round((psutil.net_io_counters().bytes_sent - before) / SIZE)


@pytest.mark.parametrize(
    "data",
    [
        f"[numpy.ones({SIZE}, 'uint8')]",
        f"[numpy.ones({SIZE // 1024}, 'uint8') for _ in range(1024)]",
        f"[bytearray([1]) * {SIZE}]",
    ],
    ids=["one array", "small arrays", "no array"],
)
def test_large_data_crosses_once_and_again_only_when_it_has_changed(notebook, data):
    cell = "%%gpu_all -o r\nint(data[0][0])"
    notebook.run(f"import numpy\ndata = {data}")
    assert crossings(notebook, cell) == 1
    assert crossings(notebook, cell) == 0
    assert notebook.value("list(r)") == [1, 1, 1]
    notebook.run("data[0][0] = 2")
    assert crossings(notebook, cell) == 1
    assert notebook.value("list(r)") == [2, 2, 2]


def test_a_replacement_gets_the_data_from_its_own_node(notebook):
    notebook.run(f"import numpy\ndata = numpy.full({SIZE}, 3, 'uint8')")
    notebook.run("%%gpu_all\ndata[0]")
    notebook.run("%gpu_pool restart")
    assert crossings(notebook, "%%gpu_all -o r\nint(data[0])") == 0
    assert notebook.value("list(r)") == [3, 3, 3]


def test_the_nodes_drop_data_that_the_notebook_has_dropped(notebook):
    size = SIZE + (1 << 20)
    notebook.run(f"import numpy\ndata = numpy.ones({size}, 'uint8')")
    notebook.run("%%gpu_all\nint(data[0])")
    actors = [
        each
        for each in psutil.process_iter(["cmdline"])
        if "ray::Host" in "".join(each.info["cmdline"] or ())
    ]
    assert [sizes_of_open_files(actor).count(size) for actor in actors] == [1, 1, 1]
    notebook.run("del data")
    wait_until(lambda: not any(size in sizes_of_open_files(actor) for actor in actors))


def sizes_of_open_files(process):
    sizes = []
    for file in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            sizes.append(file.stat().st_size)
    return sizes


def test_large_results_are_writable_and_outlive_the_pool(notebook):
    notebook.run(f"%%gpu_all -o r\nimport numpy\nnumpy.full({SIZE}, nbgpu.worker().index, 'uint8')")
    notebook.run("%gpu_pool stop\nfor array in r: array += 1")
    assert notebook.value("[(int(array.min()), int(array.max())) for array in r]") == [(1, 1), (2, 2), (3, 3)]
