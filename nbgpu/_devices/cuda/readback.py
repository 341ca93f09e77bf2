"""Reads single numbers from a GPU without waiting for it, so that `nbgpu.log(loss=loss)` stalls no training.

Each is copied into pinned memory that holds a mark, and has arrived when the mark is gone. Looking takes no
CUDA call, so another thread can do it even while a graph is being captured.
"""

import sys
from collections import defaultdict
from typing import Any, NamedTuple

_MARK = 0xFFFDFFFDFFFDFFFD  # in every width a NaN that no kernel makes; an equal int is only read later
_WORD = 8
_SLOTS_PER_PAGE = 256


class _Slot(NamedTuple):
    """One word of pinned memory: as a tensor to copy into, and as `words[position]` to look at."""

    tensor: Any
    words: memoryview
    position: int


_free: defaultdict[Any, list[_Slot]] = defaultdict(list)  # by dtype


class Readback:
    """A copy, still on its way to the host, of the value that a tensor has at this point of its stream."""

    __slots__ = ("_device", "_slot")

    def __init__(self, tensor: Any) -> None:
        free = _free[tensor.dtype]
        free += () if free else _new_slots(tensor.dtype)
        self._device, self._slot = tensor.get_device(), free.pop()
        self._slot.words[self._slot.position] = _MARK
        source = tensor.detach() if tensor.requires_grad else tensor
        self._slot.tensor.copy_(source.reshape(()) if source.ndim else source, non_blocking=True)

    @staticmethod
    def suits(value: Any) -> bool:
        """Whether it is a plain CUDA tensor of one real number."""
        torch = sys.modules.get("torch")
        if torch is None or type(value) not in (torch.Tensor, torch.nn.Parameter) or not value.is_cuda:
            return False
        return bool(value.numel() == 1 and value.layout is torch.strided and not value.is_complex())

    @staticmethod
    def is_capturing() -> bool:
        """Whether a CUDA graph is being captured, so that no tensor has its value yet."""
        return bool(sys.modules["torch"].cuda.is_current_stream_capturing())

    @property
    def has_arrived(self) -> bool:
        return bool(self._slot.words[self._slot.position] != _MARK)

    def wait(self) -> None:
        """Raises RuntimeError if a kernel has broken the context."""
        if not self.has_arrived:
            sys.modules["torch"].cuda.synchronize(self._device)

    def take(self) -> int | float:
        """The number, once it has arrived or been waited for. It can be taken once."""
        tensor = self._slot.tensor
        number: int | float = tensor.item()
        _free[tensor.dtype].append(self._slot)
        return number + 0  # `True` counts as 1.


def _new_slots(dtype: Any) -> list[_Slot]:
    torch = sys.modules["torch"]
    with torch.inference_mode(False):  # or they could be written only in that mode
        page = torch.empty(_SLOTS_PER_PAGE * _WORD, dtype=torch.uint8, device="cpu", pin_memory=True)
        tensors = page.view(dtype)[:: _WORD // dtype.itemsize].unbind()
    words = memoryview(page.numpy()).cast("Q")
    return [_Slot(tensor.detach(), words, position) for position, tensor in enumerate(tensors)]
