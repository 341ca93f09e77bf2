"""safetensors, which reads and writes its files in Rust."""

from nbgpu._files.in_c import opens_in_c
from nbgpu._files.uses import Access

for _module in ("safetensors", "safetensors.torch", "safetensors.numpy"):
    opens_in_c(_module, "serialize_file", "1 filename", Access.SAVE)
    opens_in_c(_module, "safe_open", "0 filename", Access.READ)
