"""Loaders, pools and processes that an item starts itself."""

import multiprocessing
import signal

import pytest

DATASET = """
import collections, dataclasses, functools, torch
from torch.utils.data import DataLoader

Batch = collections.namedtuple("Batch", "points offset")
OFFSET, SCALE = 0, 1

@dataclasses.dataclass(slots=True)
class Point:
    x: int

@functools.cache
def triangle(n):
    return n and n + triangle(n - 1)

class Points(torch.utils.data.Dataset):
    def __init__(self, points):
        self.points, self.weights = points, torch.ones(1_000_000)
    @functools.cached_property
    def size(self):
        return len(self.points)
    def __len__(self):
        return self.size
    def __getitem__(self, i):
        return self.points[i], SCALE * triangle(i) * int(self.weights[i])

def start(worker):
    global OFFSET
    OFFSET = 7

def collate(samples):
    return Batch(samples, OFFSET)

points = Points([Point(x) for x in range(3)])
"""


@pytest.mark.parametrize(
    "method", sorted({"spawn", "forkserver"} & {*multiprocessing.get_all_start_methods()})
)
def test_torchs_loader_reads_a_notebooks_dataset(notebook, method):
    notebook.run(DATASET)
    # A fork server lives as long as its worker.
    notebook.run(f"""%%gpu_map scale in [10] -o r {"--isolate" * (method == "forkserver")}
SCALE = scale
(batch,) = DataLoader(
    points, 3, num_workers=1, multiprocessing_context={method!r}, collate_fn=collate, worker_init_fn=start
)
batch""")
    assert notebook.value("r[0] == Batch([(Point(0), 0), (Point(1), 10), (Point(2), 30)], 7)")
    assert notebook.value("type(r[0]) is Batch")


def test_a_pool_runs_a_notebooks_functions_with_its_initializers_globals(new_notebook, pool_options):
    notebook = new_notebook()
    notebook.run(f"%gpu_pool {pool_options}")
    notebook.run("""
import collections, multiprocessing, sys
from concurrent.futures import ProcessPoolExecutor

Power = collections.namedtuple("Power", "value calls")
BASE, CALLS, EXTRA = None, [], 0

def prepare(base):
    global BASE
    BASE = base

def power(exponent):
    CALLS.append(exponent)
    return Power(BASE**exponent + EXTRA, len(CALLS))

def calls():
    return CALLS, "torch" in sys.modules
""")
    cell = notebook.run("""%%gpu_map base in [2, 3] -o r
EXTRA, spawn = 100 * base, multiprocessing.get_context("spawn")
with spawn.Pool(1, prepare, [base]) as pool:
    powers, seen = pool.map(power, [1, 2], chunksize=1), pool.apply(calls)
with ProcessPoolExecutor(1, spawn, prepare, [base]) as executor:
    powers.append(executor.submit(power, 3).result())
[tuple(each) for each in powers], seen""")
    assert notebook.value("list(r)") == [
        ([(202, 1), (204, 2), (208, 1)], ([1, 2], False)),
        ([(303, 1), (309, 2), (327, 1)], ([1, 2], False)),
    ]
    assert "Warning" not in cell.stderr


def test_a_process_runs_a_function_of_the_cell_and_starts_another(notebook):
    notebook.run("""%%gpu_map n in [3] -o r
import multiprocessing
def descend(depth, queue):
    if depth:
        child = multiprocessing.get_context("spawn").Process(target=descend, args=(depth - 1, queue))
        child.start()
        child.join()
    queue.put(n * depth)
queue = multiprocessing.get_context("spawn").SimpleQueue()
descend(2, queue)
[queue.get() for _ in range(3) if not queue.empty()]""")
    assert notebook.value("r[0]") == [0, 3, 6]


def test_a_task_that_cannot_be_sent_fails_and_does_not_hang_its_pool(notebook):
    cell = notebook.fail("""%%gpu_map i in [0]
import multiprocessing, threading
lock = threading.Lock()
def guarded():
    return lock.locked()
with multiprocessing.get_context("spawn").Pool(1) as pool:
    pool.apply(guarded)""")
    assert cell.error == "TransferError"
    assert "`guarded`" in cell.message and "_thread.lock" in cell.message and "initializer" in cell.message


def notes(notebook, failing):
    """The notes on the error of an item whose loader's process runs this statement."""
    notebook.run(f"""
import signal, torch
class Failing(torch.utils.data.Dataset):
    def __len__(self):
        return 1
    def __getitem__(self, i):
        {failing}
""")
    # torch learns which signal has killed a process only if that is its own child, and not a fork server's.
    loader = "torch.utils.data.DataLoader(Failing(), num_workers=1, multiprocessing_context='fork')"
    notebook.fail(f"%%gpu_map i in [0] -o r\nlist({loader})")
    return notebook.value("''.join(getattr(r.errors[0], '__notes__', []))")


@pytest.mark.skipif(not hasattr(signal, "SIGBUS"), reason="needs SIGBUS")
def test_a_loaders_bus_error_gets_a_note_on_shared_memory(notebook):
    no_core_file = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    note = notes(notebook, f"{no_core_file}; signal.raise_signal(signal.SIGBUS)")
    assert "/dev/shm" in note and "num_workers=0" in note and "--shm-size" in note


@pytest.mark.parametrize(
    ("message", "is_shortage"),
    [
        ("unable to write to file </torch_8_2_0>: No space left on device (28)", True),
        (
            "unable to allocate shared memory(shm) for file </torch_8_2_0>: No space left on device (28)",
            True,
        ),
        (
            "unable to open shared memory object </torch_8_2_0> in read-write mode: Too many open files (24)",
            False,
        ),
        ("unable to write to file <weights.bin>: No space left on device (28)", False),
    ],
)
def test_only_torchs_messages_of_full_shared_memory_get_the_note(notebook, message, is_shortage):
    assert ("/dev/shm" in notes(notebook, f"raise RuntimeError({message!r})")) == is_shortage
