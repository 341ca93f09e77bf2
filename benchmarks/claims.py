"""The steps that measure what nbgpu says of itself: memory, growth and idling."""

import contextlib
import functools
import gc
import itertools
import statistics
import tempfile
import textwrap
import time
import types
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import torch

from benchmarks.bench import MIB, check
from benchmarks.loops import check_values
from benchmarks.steps import PLAIN
from benchmarks.table import time_global


def private_bytes(process):
    memory = process.memory_info()
    return memory.rss - memory.shared


def held_bytes():
    """By this process and its workers. Shared memory may be mapped by none, so the machine's is counted."""
    own = psutil.Process()
    return sum(map(private_bytes, [own, *own.children(recursive=True)])) + psutil.virtual_memory().shared


def gpu_bytes():
    return torch.cuda.get_device_properties(0).total_memory


def idle(bench):
    def cpu_seconds():
        return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))

    time.sleep(1)  # Workers tidy up after a call.
    seconds, before = bench.scaled(4, 1), cpu_seconds()
    time.sleep(seconds)
    bench.record("idle", [(cpu_seconds() - before) / seconds * 100])


def memory(bench):
    [crew], size = bench.crews(4), bench.scaled(bench.size, 64 * MIB)

    def peak_while_reading(total):
        private, shared = {}, 0
        while len(private) < crew.workers:
            for i, (pid, value, own, common) in enumerate(
                crew.map(bench.cell.memory_after_reading, range(4))
            ):
                check(value, total + i)
                private[pid], shared = max(own, private.get(pid, 0)), max(shared, common)
        return sum(private.values()) + shared + private_bytes(psutil.Process()) - bench.cell.X.nbytes

    without = peak_while_reading(bench.fresh_global("numpy", 8)[1])
    at_rest = held_bytes()
    copies = (peak_while_reading(bench.fresh_global("numpy", size)[1]) - without) / size
    if copies < 0.5:
        raise RuntimeError("This system does not account for shared memory, or other programs disturb it.")
    bench.record("copies", [copies])
    bench.cell.X = None
    gc.collect()
    time.sleep(1)
    bench.record("kept", [(held_bytes() - at_rest) / size])


def many(bench):
    for key, count in ("many-tenth", bench.scaled(100_000, 200)), ("many", bench.scaled(1_000_000, 2_000)):
        sample = functools.partial(
            bench.time_map, bench.cell.square_by_numpy, range(count), [i * i for i in range(count)]
        )
        bench.record(key, bench.repeat(sample, most=3, least=1, seconds=6))


def large(bench):
    for key, size in ("large-tenth", bench.size), ("large", 10 * bench.size):
        samples = bench.repeat(
            lambda size=size: time_global(bench, "numpy", size=size)[0], least=1, seconds=5
        )
        bench.record(key, samples)


def forty(bench):
    bench.stop_crews()  # Their contexts hold GPU memory.
    [crew] = bench.crews(1)
    torch.cuda.empty_cache()
    try:
        bench.cell.X = torch.ones(int(0.4 * gpu_bytes()) // 8, dtype=torch.int64, device=bench.device)
        seconds = bench.time_map(bench.cell.read_then_overwrite, range(3), [(1, 1)] * 3, crew)
        check((int(bench.cell.X.min()), int(bench.cell.X.max())), (1, 1))
    finally:
        bench.cell.X = None
        torch.cuda.empty_cache()
    bench.record("forty", [seconds])


def isolate(bench):
    pids = {worker.pid for worker in bench.crew.pool.status()}

    def sample():
        seconds, [(pid, value)] = bench.timed(
            lambda: bench.crew.map(bench.cell.first_result, [1], isolate=True)
        )
        check((pid in pids, value), (False, 7))
        pids.add(pid)
        return seconds

    bench.record("isolate", bench.repeat(sample, seconds=4))


def independent_loop(bench):
    body = "time.sleep(0.02)\nwith torch.no_grad():\n    outputs.append(net(batch).cpu())"
    _beside_the_plain_cell(bench, "independent-loop", "net = small_network()", body)


def epoch_loop(bench):
    setup = "net = small_network()\noptimizer = torch.optim.SGD(net.parameters(), 0.1)"
    body = """time.sleep(0.02)
optimizer.zero_grad()
loss = torch.nn.functional.mse_loss(net(batch), batch)
loss.backward()
optimizer.step()
outputs.append(loss.item())"""
    _beside_the_plain_cell(bench, "epoch-loop", setup, body)


def stateful_loop(bench):
    body = "outputs.append(model.respond(batch).cpu())"
    _beside_the_plain_cell(bench, "stateful-loop", "model = Recurrence()", body)


def saving_loop(bench):
    body = """time.sleep(0.02)
torch.save(net.state_dict(), f"{folder}/{number}.pt")
append_line(f"{folder}/log", number)
outputs.append(net(batch).detach().cpu())"""
    with tempfile.TemporaryDirectory() as folder:
        _beside_the_plain_cell(bench, "saving-loop", f"net, folder = small_network(), {folder!r}", body)
        numbers = Path(folder, "log").read_text().split()
        count = bench.scaled(100, 6)
        check(numbers, [str(at % count) for at in range(2 * (1 + bench.scaled(5, 1)) * count)])


def reading_loop(bench):
    from PIL import Image

    body = "outputs.append(mean_pixels(folder, range(100 * number, 100 * number + 100)))"
    with tempfile.TemporaryDirectory() as folder:
        for number in range(100 * bench.scaled(100, 6)):
            Image.fromarray(np.random.randint(256, size=(64, 64, 3), dtype="uint8")).save(
                f"{folder}/{number}.jpg"
            )
        _beside_the_plain_cell(bench, "reading-loop", f"folder = {folder!r}", body)


def _beside_the_plain_cell(bench, step, setup, body):
    """Time a loop's cell plainly and under `%%gpu_map`, by turns and each time after a new `setup`.

    A pass runs `body` on its `number` and `batch`. The first turn only warms the workers.
    """
    notebook, magic = vars(bench.cell), _magic_of(bench)
    batches = torch.rand(bench.scaled(100, 6), 32, 64, device=bench.device)
    loop = "outputs = []\nfor number, batch in enumerate(batches):\n" + textwrap.indent(body, "    ")
    ways = {PLAIN: lambda: exec(loop, notebook), bench.who: lambda: magic("", loop)}
    samples, outputs = {who: [] for who in ways}, {}
    with mock.patch.dict(notebook, batches=batches):
        for _ in range(1 + bench.scaled(5, 1)):
            for who, run in ways.items():
                exec(setup, notebook)
                samples[who].append(bench.timed(run)[0])
                outputs[who] = notebook["outputs"]
            check_values(outputs[bench.who], outputs[PLAIN], 1e-3)
    for who, seconds in samples.items():
        bench.record(step, seconds[1:], who=who)


def running_sum(bench):
    results, count = bench.scaled((600, 8 * MIB // 8), (60, MIB // 8))
    names = {"total": np.zeros(count, np.int64), "held": [], "measure": lambda _: held_bytes()}
    loop = f"""for i in range({results}):
    total += large_result((i, {count}))
    if i % 10 == 0:
        held.append(measure(len(held)))"""
    with mock.patch.dict(vars(bench.cell), names):
        _magic_of(bench)("", loop)
    check(set(np.unique(names["total"]).tolist()), {sum(range(results))})
    bench.record("running-sum", [_growth(names["held"])])


def _magic_of(bench):
    """A function that runs a `%%gpu_map` cell on the crew, with `__main__` as the notebook."""
    from nbgpu._magics.magics import GpuMagics

    shell = types.SimpleNamespace(
        user_ns=vars(bench.cell), user_global_ns=vars(bench.cell), transform_cell=str, history_manager=None
    )
    bench.cell.crew_pool = bench.crew.pool
    return lambda line, cell: GpuMagics(shell).gpu_map(f"--pool crew_pool -q {line}", cell)


def _growth(held):
    third = len(held) // 3
    return (statistics.median(held[-third:]) - statistics.median(held[:third])) / MIB


def imap(bench):
    results, count = bench.scaled((600, 8 * MIB // 8), (60, MIB // 8))
    endless = ((i, count) for i in itertools.count())
    total, held = np.zeros(count, np.int64), []
    with contextlib.closing(bench.crew.pool.imap(bench.cell.large_result, endless)) as stream:
        for i, result in enumerate(itertools.islice(stream, results)):
            total += result
            if i % 10 == 0:
                held.append(held_bytes())
    check(set(np.unique(total).tolist()), {sum(range(results))})
    bench.record("imap", [_growth(held)])


def loader(bench):
    import nbgpu
    from benchmarks.loader import BATCH, COLUMNS, ROWS, check_batches, epoch_ms

    rows, device = bench.scaled(ROWS, 1_000), bench.device
    tensors = torch.rand(rows, COLUMNS, device=device), torch.randint(10, (rows,), device=device)
    dataset = torch.utils.data.TensorDataset(*tensors)
    loaders = [kind(dataset, BATCH, shuffle=True) for kind in (torch.utils.data.DataLoader, nbgpu.DataLoader)]
    check_batches(loaders)
    epochs = bench.repeat(lambda: [epoch_ms(each, device) / 1000 for each in loaders], seconds=3)
    for who, samples in zip(("torch", "nbgpu"), zip(*epochs, strict=True), strict=True):
        bench.record("loader", samples, who=who)
