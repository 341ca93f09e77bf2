"""ClearML's tasks and loggers."""

from nbgpu._objects import traits

traits.WRITERS.include("clearml", "Logger Task")
