"""Rich's consoles and progress displays."""

from nbgpu._objects import traits

traits.WRITERS.include("rich", "Progress Console")
