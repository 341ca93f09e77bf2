"""The context of `decimal`. Its flags only record what has happened, and stay behind."""

import operator
from collections.abc import Callable
from typing import Any

from nbgpu._environment.settings.adapter import Adapter, Settings, register

_FIELDS = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")
_fields_of = operator.attrgetter(*_FIELDS)


@register
class Decimal(Adapter):
    name = "decimal"
    has_blocks = True
    decisive = ("prec", "rounding")

    @classmethod
    def suits(cls, module: object) -> bool:
        return hasattr(module, "getcontext")

    def read(self) -> Settings:
        context = self.module.getcontext()
        return dict(zip(_FIELDS, _fields_of(context), strict=True), traps=context.traps.copy())

    def write(self, name: str, value: Any) -> None:
        setattr(self.module.getcontext(), name, dict(value) if name == "traps" else value)

    def watch(self) -> Callable[[], bool]:
        current = self.module.getcontext
        fields, copy = _fields_of(current()), current().copy()
        return lambda: _fields_of(context := current()) == fields and context.traps == copy.traps
