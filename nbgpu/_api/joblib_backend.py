"""The joblib back end "nbgpu", which sends joblib's and scikit-learn's work to the default pool."""

import concurrent.futures
from collections.abc import Callable
from typing import Any

from joblib.parallel import AutoBatchingMixin, ParallelBackendBase, SequentialBackend

from nbgpu._api.futures import Future
from nbgpu._api.pool import default_pool
from nbgpu._calls import mapping
from nbgpu._calls.options import with_defaults
from nbgpu._devices import identity
from nbgpu._environment.settings import notebook_settings
from nbgpu._util.libraries import private, require

Pending = concurrent.futures.Future[Any]


class JoblibBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    default_n_jobs = -1  # Without this, an unset `n_jobs` runs everything in the caller.
    supports_retrieve_callback = True
    supports_return_generator = True
    supports_timeout = True

    def __init__(self, **options: Any) -> None:
        _check_overrides()
        super().__init__(**options)
        self._pending: set[Pending] = set()
        self._settings: notebook_settings.Captured = {}

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if identity.own is not None:
            return 1
        workers = default_pool()._workers.engine().workers.most
        n_jobs = -1 if n_jobs is None else n_jobs
        if n_jobs > 0:
            return n_jobs
        # Told of one job, joblib would run in the caller even where the pool has a worker to offer.
        return max(workers + 1 + n_jobs, 2)

    def configure(self, n_jobs: int = -1, parallel: Any = None, **options: Any) -> int:
        self.parallel = parallel
        return self.effective_n_jobs(n_jobs)

    def start_call(self) -> None:
        """Note the caller's settings: joblib submits later batches from another thread, which has its own."""
        self._settings = notebook_settings.capture()

    def get_nested_backend(self) -> tuple[Any, None]:
        return SequentialBackend(nesting_level=(self.nesting_level or 0) + 1), None

    def submit(self, func: Callable[[], Any], callback: Callable[[Pending], None] | None = None) -> Pending:
        try:
            call, results = mapping.single(
                default_pool()._workers, func, (), {}, with_defaults(background=True)
            )
            assert call.plan is not None
            call.plan.context.settings |= self._settings
            future: Pending = Future(call, results)
        except Exception as error:  # joblib may be calling from a callback, where nobody would hear of it.
            future = concurrent.futures.Future()
            future.set_exception(error)
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        if callback is not None:
            future.add_done_callback(callback)
        return future

    apply_async = submit  # its name before joblib 1.5

    def retrieve_result_callback(self, future: Pending) -> Any:
        return future.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        for future in self._pending.copy():
            if isinstance(future, Future):
                future.stop()

    def terminate(self) -> None:
        self.reset_batch_stats()


def _check_overrides() -> None:
    """Raise if joblib lacks a name that the back end overrides. It would never use the override."""
    either = "submit", "apply_async"
    private(ParallelBackendBase, *either)
    others = (name for name in vars(JoblibBackend) if not name.startswith("_") and name not in either)
    require(ParallelBackendBase, *others)
