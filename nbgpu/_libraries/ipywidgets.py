"""Jupyter's widgets."""

from nbgpu._objects import traits

traits.WRITERS.include("ipywidgets", "Widget")
