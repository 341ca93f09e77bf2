"""pandas frames and series that share memory, and must still not see each other's changes."""

from typing import Any

from nbgpu._transfer.packing import Packer


def reduce_frame(packer: Packer, frame: Any) -> Any:
    """pandas copies before it writes to memory that it knows to be shared. A pickle forgets that it is."""
    blocks = getattr(frame._mgr, "blocks", ())
    if not any(block.refs.has_reference() for block in blocks if getattr(block, "refs", None)):
        return NotImplemented
    make, arguments, state, *_ = frame.__reduce_ex__(5)
    return make, arguments, state, None, None, _fill_shared


def _fill_shared(frame: Any, state: Any) -> None:
    frame.__setstate__(state)
    vars(frame)["_nbgpu_sharer"] = frame.copy(deep=False)
