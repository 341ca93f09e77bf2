"""The pool that magics and functions use when they are given none."""

import threading
from collections.abc import Mapping, Sequence

from nbgpu._api.layout import Layout
from nbgpu._api.pool import Pool
from nbgpu._errors import OptionError
from nbgpu._frames import without_own_frames
from nbgpu._transfer import segments

_pool: Pool | None = None
_lock = threading.RLock()


def current() -> Pool | None:
    return _pool if _pool is not None and _pool._is_open else None


@without_own_frames
def default_pool() -> Pool:
    """The default pool, which starts on first use and stays warm."""
    global _pool
    with _lock:
        _pool = current() or Pool()
        return _pool


def chosen(pool: object) -> Pool:
    if pool is not None and not isinstance(pool, Pool):
        raise OptionError(f"pool must be an nbgpu.Pool, not a {type(pool).__name__}.")
    return pool or default_pool()


def configure(
    processes: int | None,
    gpus: Sequence[int] | None,
    per_gpu: int | str | None,
    env: Mapping[str, str] | None,
    ray: str | None,
) -> Pool:
    """The same options change nothing. Others restart the pool, which keeps its setup steps."""
    global _pool
    with _lock:
        _pool = current()
        if _pool is None:
            _pool = Pool(processes, gpus=gpus, per_gpu=per_gpu, env=env, ray=ray)
        else:
            _pool._rearrange(Layout.of(processes, gpus, per_gpu, env, ray))
        return _pool


def stop() -> None:
    global _pool
    with _lock:
        pool, _pool = _pool, None
    if pool is not None:
        pool.terminate()
    segments.forget_all()
