"""Counts who holds the memory of a torch tensor."""

import ctypes
import sys

_COUNT_AT = tuple.__itemsize__  # `c10::intrusive_ptr_target::refcount_`, after the pointer to its methods


def storage_holders(address: int) -> int:
    """How many tensors and storage objects use the live storage whose `_cdata` is `address`."""
    count = getattr(sys.modules["torch"]._C, "_storage_Use_Count", None)
    # In torch 2.4, only the builds for CUDA have that function.
    return int(count(address)) if count else ctypes.c_uint32.from_address(address + _COUNT_AT).value
