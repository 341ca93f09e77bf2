"""The runner of a whole loop's passes."""

from collections.abc import Container
from types import CodeType
from typing import TYPE_CHECKING, Any, cast

from nbgpu._loops.plan import LoopPlan
from nbgpu._protocol.runners import BodyRunner, Scope

if TYPE_CHECKING:
    from nbgpu._worker.copies import Copies


class PassRunner(BodyRunner):
    """Runs the work of one pass. Its value is the pass's `Record`.

    The notebook makes it, and so `record` is imported only where a worker uses it.
    """

    audits = True
    lands_with_variables = True  # where the plain loop would have made them

    def __init__(self, code: CodeType, plan: LoopPlan) -> None:
        super().__init__(code)
        self.plan, self.withheld = plan, plan.withheld
        self._in_worker: Any = None

    def run(self, scope: Scope, index: int, item: Any, *, is_last: bool) -> object:
        from nbgpu._loops.record import passes

        self._in_worker = self._in_worker or passes.PassRecorder(self.plan, self.code)
        return self._in_worker.record(cast("Copies", scope), index, item, is_last=is_last)

    def observe(self, scope: Scope, group: Any, foreign: Container[int], mappings: list[Any]) -> None:
        from nbgpu._loops.record import passes

        passes.note_originals(self.plan, scope.globals, group, foreign, mappings)
