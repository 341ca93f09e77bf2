"""NumPy's handling of floating-point errors, and its print options."""

import sys
from collections.abc import Callable
from typing import Any

from nbgpu._environment.settings.adapter import Adapter, Settings, register


@register
class Numpy(Adapter):
    name = "numpy"

    def read(self) -> Settings:
        numpy = self.module
        return {**numpy.geterr(), "errcall": numpy.geterrcall(), **numpy.get_printoptions()}

    def write(self, name: str, value: Any) -> None:
        numpy = self.module
        if name == "errcall":
            numpy.seterrcall(value)
        elif name in numpy.geterr():
            numpy.seterr(**{name: value})
        else:  # A call that leaves out the formatter resets it.
            options = {**numpy.get_printoptions(), name: value}
            numpy.set_printoptions(**{key: each for key, each in options.items() if each is not None})

    def watch(self) -> Callable[[], bool]:
        try:  # From NumPy 2.1 on, each change puts a new object into one of two context variables.
            errors = sys.modules["numpy._core.umath"]._extobj_contextvar.get
            printing = sys.modules["numpy._core.printoptions"].format_options.get
        except (KeyError, AttributeError):
            return super().watch()
        values = errors(), dict(printing())
        return lambda: (errors(), printing()) == values
