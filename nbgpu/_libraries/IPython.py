"""IPython's objects that show something."""

from nbgpu._objects import traits

traits.WRITERS.include("IPython", "DisplayHandle")
traits.PICTURES.add("IPython", "Image", lambda image: image.data if isinstance(image.data, bytes) else None)
