"""Pillow's images."""

from nbgpu._objects import traits

traits.WRITERS.include("PIL", "ImageDraw")
traits.DESCRIPTIONS.add("PIL", "Image", lambda image: f"Image({image.width}x{image.height}, {image.mode})")
traits.PICTURES.add("PIL", "Image", lambda image: image)
