"""h5py's files, groups and data sets."""

from typing import Any

from nbgpu._files.in_c import opens_in_c
from nbgpu._files.uses import Access
from nbgpu._objects import traits

traits.WRITERS.include("h5py", "HLObject")


def _access(name: object, mode: str, *args: Any, **keywords: Any) -> Access:
    return {"r": Access.READ, "w": Access.SAVE}.get(mode, Access.UPDATE)


opens_in_c("h5py._hl.files", "make_fid", "0 name", _access)
