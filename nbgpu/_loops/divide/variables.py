"""All that the division of a loop needs to know about the values of its variables."""

import enum
from collections.abc import Callable
from typing import NamedTuple


class VariableKind(enum.Enum):
    PLAIN = "a value that nobody can change"
    CONTAINER = "a list, dict, set or deque"
    IMPORT = "a module, or a library's function or class"
    FUNCTION = "a function or class of the user's"
    NETWORK = "a torch module"
    MODEL = "an estimator, a pipeline or another object that predicts"
    OPTIMIZER = "a torch optimizer"
    OBJECT = "anything else that can be copied"
    LASTING = "a name that the workers have of their own"
    OUTLET = "what lives in the notebook and takes output: a file, a bar, axes, a tracker's run"
    ITERATOR = "what is used up by reading it"
    LOGGER = "an outlet, but a function or a line that only logs can use the worker's"
    PYPLOT = "a module that draws on the current figure"
    TRACKER = "a module that logs to the current run"


class Variable(NamedTuple):
    kind: VariableKind
    reads: frozenset[str] = frozenset()  # the globals that the notebook's code in it may read
    words: frozenset[str] = frozenset()  # the attributes that this code names
    stores: frozenset[str] = frozenset()  # the globals that it may assign
    is_data: bool = False  # an array or a table
    is_table: bool = False
    has_weights: bool = False  # a torch module with parameters
    has_figure: bool = False  # a module that draws, while a figure is open
    is_own_logger: bool = False  # made by hand or changed, so that a worker's would not do the same


Describe = Callable[[str], Variable | None]
"""Tells about a name as the loop begins. None for a builtin, and for a name that has no value."""
