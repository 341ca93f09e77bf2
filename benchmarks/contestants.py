"""Each contestant behind one interface. A library is imported on starting, which a cold start includes.

`map` gives one item at a time to the next free worker, with whatever the function captures.
The tuned idiom is `share`, once, and then `map_chunks`, which sends each worker one message.
"""

import itertools
import os
import warnings
from pathlib import Path

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
LOOPBACK = "127.0.0.1"

_tokens = itertools.count()
_held = {}  # in a worker: the shared data, as the kind of array that it was in the notebook


def chunks(items, count):
    items = list(items)
    size = -(-len(items) // count)
    return [items[start : start + size] for start in range(0, len(items), size)]


def joined(lists):
    return [value for values in lists for value in values]


def run_chunk(fn, items, array, label):
    if array is None:
        return [fn(item) for item in items]
    if label not in _held:
        import torch

        _held.clear()
        _, device = label
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The array is read-only, and nothing writes to it.
            _held[label] = array if device is None else torch.from_numpy(array).to(device)
    return [fn(_held[label], item) for item in items]


class Nbgpu:
    def __init__(self, workers, **layout):
        import nbgpu

        self.workers = workers
        self.pool = nbgpu.Pool(**layout) if layout else nbgpu.Pool(workers)

    def map(self, fn, items, **options):
        return self.pool.map(fn, items, **options)

    def stop(self):
        self.pool.terminate()


class Peer:
    """Tensors are shared as NumPy arrays, which every peer moves fastest, and rebuilt once per worker."""

    handle = label = None

    def share(self, data):
        device = str(data.device) if hasattr(data, "cpu") else None
        self.label = next(_tokens), device
        self.handle = self.place(data if device is None else data.cpu().numpy())

    def unshare(self):
        self.handle = self.label = None


class Joblib(Peer):
    def __init__(self, workers, scratch):
        import joblib

        self.workers, self._joblib, self._scratch = workers, joblib, Path(scratch)

    def map(self, fn, items):
        return self._joblib.Parallel(self.workers)(self._joblib.delayed(fn)(item) for item in items)

    def place(self, array):
        path = self._scratch / f"shared-{os.getpid()}-{self.label[0]}"
        self._joblib.dump(array, path)
        return self._joblib.load(path, mmap_mode="r")

    def unshare(self):
        if self.handle is not None:
            os.remove(self.handle.filename)
        super().unshare()

    def map_chunks(self, fn, items):
        task = self._joblib.delayed(run_chunk)
        tasks = [task(fn, chunk, self.handle, self.label) for chunk in chunks(items, self.workers)]
        return joined(self._joblib.Parallel(self.workers)(tasks))

    def stop(self):
        """joblib ends its workers when Python exits."""


def joblib_with_one_worker(fn, items):
    """`n_jobs=1` would run in the caller, so this is joblib's default back end with a pool of one."""
    import joblib
    from joblib.executor import get_memmapping_executor
    from joblib.parallel import LokyBackend

    class OneWorker(LokyBackend):
        def configure(self, n_jobs=1, parallel=None, prefer=None, require=None, **options):
            self._workers = get_memmapping_executor(1, timeout=300, context_id=parallel._id, **options)
            self.parallel = parallel
            return n_jobs

    parallel = joblib.Parallel(2, backend=OneWorker(nesting_level=0), pre_dispatch=2)  # 2 for each worker
    return parallel(joblib.delayed(fn)(item) for item in items)


class Ipyparallel(Peer):
    def __init__(self, workers, scratch):
        import ipyparallel

        self.workers, self._reference = workers, ipyparallel.Reference("shared")
        self._cluster = ipyparallel.Cluster(n=workers, controller_ip=LOOPBACK, controller_location=LOOPBACK)
        self._client = self._cluster.start_and_connect_sync()
        self._client[:].use_cloudpickle().get()  # Without it, a function arrives without its globals.
        self._balanced = self._client.load_balanced_view()

    def map(self, fn, items):
        return self._balanced.map_sync(fn, list(items))

    def place(self, array):
        self._client[:].push({"shared": array}, block=True)
        return self._reference

    def map_chunks(self, fn, items):
        pending = [
            self._client[engine].apply_async(run_chunk, fn, chunk, self.handle, self.label)
            for engine, chunk in zip(self._client.ids, chunks(items, self.workers), strict=False)
        ]
        return joined(each.get() for each in pending)

    def stop(self):
        self._client.close()
        self._cluster.stop_cluster_sync()


class Dask(Peer):
    def __init__(self, workers, scratch):
        import distributed

        self.workers = workers
        self._cluster = distributed.LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host=LOOPBACK,
            dashboard_address=f"{LOOPBACK}:0",
            scheduler_kwargs={"dashboard": False},
        )
        self._client = distributed.Client(self._cluster)
        self._addresses = list(self._client.nthreads())

    def map(self, fn, items):
        return self._client.gather(self._client.map(fn, list(items), pure=False))

    def place(self, array):
        return self._client.scatter([array], broadcast=True, hash=False)[0]

    def map_chunks(self, fn, items):
        futures = [
            self._client.submit(run_chunk, fn, chunk, self.handle, self.label, workers=[address], pure=False)
            for address, chunk in zip(self._addresses, chunks(items, self.workers), strict=False)
        ]
        return joined(self._client.gather(futures))

    def stop(self):
        self._client.close()
        self._cluster.close()


def start(name, workers, cores, scratch):
    if name == "nbgpu":
        return Nbgpu(workers)
    # The others get what nbgpu gives by default: an equal share of the cores.
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(max(1, cores // workers))))
    if name == "script":
        from benchmarks.script import Script

        return Script(workers)
    return {"joblib": Joblib, "ipyparallel": Ipyparallel, "dask": Dask}[name](workers, scratch)
