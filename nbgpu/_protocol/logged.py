"""A log record on its way from a worker to the notebook's handlers."""

import logging
import pickle
from typing import Any, NamedTuple

from nbgpu._protocol.messages import ItemId
from nbgpu._transfer.pickling.exceptions import PackedError, pack_error, unpack_error
from nbgpu._transfer.pickling.pickler import is_plain


class _Object(NamedTuple):
    """A value in a record that is not plain data: its pickle, if it has one, and its text as a fallback."""

    data: bytes | None
    text: str


class Logged(NamedTuple):
    """The message that carries a `logging.LogRecord`, with its exception if it has one."""

    item_id: ItemId | None
    loggers: list[str]  # whose handlers are to get it
    fields: dict[str, Any]
    error: PackedError | None

    @classmethod
    def of(cls, record: logging.LogRecord, item_id: ItemId | None, loggers: list[str]) -> "Logged":
        """Pack a record. Raises if its message does not fit its arguments."""
        fields, text = {**vars(record), "exc_info": None}, record.getMessage()
        if not (is_plain(record.args) and isinstance(record.msg, str | dict)):
            fields |= {"msg": text, "args": ()}
        error = record.exc_info[1] if isinstance(record.exc_info, tuple) else None
        return cls(
            item_id,
            loggers,
            {name: value if is_plain(value) else _pack(value) for name, value in fields.items()},
            None if error is None else pack_error(error),
        )

    def record(self) -> logging.LogRecord:
        """Rebuild the record in the notebook."""
        record = logging.LogRecord.__new__(logging.LogRecord)
        vars(record).update({name: _unpack(value) for name, value in self.fields.items()})
        if self.error is not None:
            error = unpack_error(self.error)
            record.exc_info = type(error), error, error.__traceback__
        return record


def _pack(value: object) -> _Object:
    try:
        return _Object(pickle.dumps(value), str(value))
    except Exception:
        return _Object(None, str(value))


def _unpack(value: object) -> object:
    if not isinstance(value, _Object):
        return value
    try:
        return value.text if value.data is None else pickle.loads(value.data)
    except Exception:
        return value.text
