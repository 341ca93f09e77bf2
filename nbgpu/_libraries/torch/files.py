"""The files that torch writes in C++, and its caches."""

from nbgpu._files.in_c import opens_in_c
from nbgpu._files.library_files import OWNERS
from nbgpu._files.uses import Access

opens_in_c("torch.serialization", "_open_zipfile_writer", "0 name_or_buffer", Access.OVERWRITE)
opens_in_c("torch.jit._script", "RecursiveScriptModule.save", "1 f", Access.SAVE)
OWNERS.update(
    f"torch.{name}" for name in ("_dynamo", "_functorch", "_inductor", "hub", "utils.cpp_extension")
)
