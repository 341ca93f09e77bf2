"""Neptune's runs."""

from nbgpu._objects import traits

traits.WRITERS.include("neptune", "Run")
