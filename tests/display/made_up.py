"""`ResultRows` made from rows, without a call."""

from collections import Counter

from nbgpu._display.views import ResultRows, Row


def row(position, value=None, status="done", metrics=None, is_outdated=False, **targets):
    return Row(position, targets or {"item": position}, value, status, None, None, metrics or {}, is_outdated)


def trials_of(rows, histories=None):
    return ResultRows(
        total=len(rows),
        row=rows.__getitem__,
        counts=lambda: Counter(each.status for each in rows),
        failed=[each.position for each in rows if each.status == "failed"],
        running=[each.position for each in rows if each.status == "running"],
        outdated=sum(each.is_outdated for each in rows),
        histories=histories or {},
    )
