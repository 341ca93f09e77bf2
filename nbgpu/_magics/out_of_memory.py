"""Frees the GPU memory of idle added workers when a cell has lacked it.

They end by themselves as the notebook fills the GPU. But one large allocation fails before that can be seen,
and leaves the GPU as empty as it was, so the cell would fail again.
"""

from IPython.core.interactiveshell import ExecutionResult, InteractiveShell

from nbgpu import _devices as devices
from nbgpu._calls import worker_pool
from nbgpu._calls.pool_options import say


def watch_for_lack_of_memory(shell: InteractiveShell) -> None:
    if _after_cell not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", _after_cell)


def _after_cell(result: ExecutionResult | None) -> None:
    error = result.error_in_exec if result else None
    if error is None or not devices.is_out_of_memory(error):
        return
    pool = worker_pool.running_default()
    if pool is not None and pool.end_idle_workers():
        say(
            "idle workers held some of the GPU's memory, and have now ended. Run the cell again. "
            "To keep the pool from adding workers, run %gpu_pool --per-gpu 1."
        )
