"""soundfile, which opens its files in C."""

from typing import Any

from nbgpu._files.in_c import opens_in_c
from nbgpu._files.uses import Access


def _access(sound: object, file: object, mode: str = "r", *args: Any, **keywords: Any) -> Access:
    return {"r": Access.READ, "w": Access.SAVE, "w+": Access.SAVE}.get(str(mode).strip("b"), Access.UPDATE)


opens_in_c("soundfile", "SoundFile.__init__", "1 file", _access)
