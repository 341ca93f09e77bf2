"""Small pictures of the values that are images. Without Pillow there are none."""

import io
from typing import Any

from nbgpu._display import formatting
from nbgpu._display.brief import is_a
from nbgpu._display.formatting import Html
from nbgpu._objects import traits

_WIDTH, _HEIGHT = 128, 64  # on the page; the picture has twice the pixels, for dense screens
_MOST_BYTES = 400_000
_MOST_FIGURES = 20  # each takes about a tenth of a second to draw
_SHORTEST_SIDE = 16
_CHANNELS = (1, 3, 4)


class Thumbnails:
    """Makes the thumbnails of one table, until they have used up its allowance."""

    def __init__(self) -> None:
        self._bytes = 0
        self._figures = 0

    def html(self, value: object, description: str) -> Html | None:
        """An `<img>` of `value`, or None if it is no image or cannot be drawn."""
        try:
            picture = self._picture(value) if self._bytes < _MOST_BYTES else None
            if picture is None:
                return None
            html = _encoded(picture, description)
        except Exception:
            return None
        self._bytes += len(html)
        return html

    def _picture(self, value: Any) -> Any:
        if picture := traits.PICTURES.get(type(value)):
            is_drawn = type(value) in traits.DRAWINGS
            self._figures += is_drawn
            found = None if is_drawn and self._figures > _MOST_FIGURES else picture(value)
            return _pillow().open(io.BytesIO(found)) if isinstance(found, bytes) else found
        if (is_a(value, "numpy", "ndarray") or is_a(value, "torch", "Tensor")) and _is_image_shaped(value):
            return _pillow().fromarray(_pixels(value))
        return None


def _pillow() -> Any:
    from PIL import Image

    return Image


def _is_image_shaped(array: Any) -> bool:
    """Whether it is a grid of bytes, or of bytes or floats with the channels first or last."""
    shape, kind = sorted(array.shape), str(array.dtype)
    if len(shape) == 2:
        return "uint8" in kind and shape[0] >= _SHORTEST_SIDE
    has_channels = len(shape) == 3 and shape[0] in _CHANNELS and shape[1] >= _SHORTEST_SIDE
    return has_channels and array.shape[1] != shape[0] and ("uint8" in kind or "float" in kind)


def _pixels(array: Any) -> Any:
    """The array as Pillow takes it. Floats outside 0 to 1, as of a normalised image, are stretched to fit."""
    import numpy as np  # `import nbgpu` does not.

    is_tensor, is_bytes = is_a(array, "torch", "Tensor"), "uint8" in str(array.dtype)
    if array.shape[0] in _CHANNELS:
        array = array.swapaxes(0, 1).swapaxes(1, 2)
    stride = max(array.shape[0] // (4 * _HEIGHT), array.shape[1] // (4 * _WIDTH), 1)
    array = array[::stride, ::stride].squeeze()
    pixels = np.nan_to_num(array.detach().cpu().float().numpy() if is_tensor else array.astype(np.float32))
    if not is_bytes:
        low, high = min(float(pixels.min()), 0), max(float(pixels.max()), 1)
        pixels = (pixels.astype(float) - low) * (255 / (high - low))
    return pixels.round().astype(np.uint8)


def _encoded(picture: Any, description: str) -> Html:
    scale = min(_WIDTH / picture.width, _HEIGHT / picture.height)
    width, height = (max(round(side * scale), 1) for side in picture.size)
    small = (picture.resize((2 * width, 2 * height)) if scale < 0.5 else picture).convert("RGBA")
    opaque = _pillow().new("RGB", small.size, "white")
    opaque.paste(small, mask=small)
    opaque.save(file := io.BytesIO(), "jpeg", quality=80)
    return formatting.image(file.getvalue(), "jpeg", width, height, description)
