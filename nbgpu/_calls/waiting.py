"""Names the other calls that a call is waiting for."""

from nbgpu._display.formatting import counted
from nbgpu._engine.call import Call
from nbgpu._engine.engine import Engine
from nbgpu._util.process import current_shell


def running_cell() -> int | None:
    """The number in the prompt of the cell that is running."""
    result = getattr(getattr(current_shell(), "displayhook", None), "exec_result", None)
    return getattr(result, "execution_count", None)


def calls_ahead(engine: Engine, call: Call) -> list[Call]:
    """The calls that hold a worker to which `call` is pinned, or that hold all workers between them."""
    holders = {process.slot: process.call for process in engine.workers.processes}
    if call.has_ended:
        return []
    if call.policy.pins is None:
        needed = set(holders) if all(holders.values()) and call not in holders.values() else set()
    else:
        needed = set(call.policy.pins.values()) - {span.worker for span in call.spans}
    others = {other for slot in needed if (other := holders.get(slot)) is not None and other is not call}
    return sorted(others, key=lambda other: other.number)


def describe(call: Call, total: int | None, cell: int | None, *, is_background: bool) -> str:
    """A call that holds up another, as the user knows it."""
    name = "background job" if is_background else "call"
    text = f"an earlier {name}" if cell is None else f"the {name} of cell [{cell}]"
    if total is None or call.reporter.noun == "call":
        return text
    return f"{text} ({call.done + len(call.failures):,} of {counted(total, call.reporter.noun)} ended)"
