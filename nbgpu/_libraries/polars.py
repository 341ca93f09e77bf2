"""Polars, which reads and writes its files in Rust."""

from nbgpu._files.in_c import opens_in_c
from nbgpu._files.uses import Access

for _format in ("csv", "ipc", "ndjson", "parquet"):
    opens_in_c("polars", f"DataFrame.write_{_format}", "1 file", Access.SAVE)
    opens_in_c("polars", f"read_{_format}", "0 source", Access.READ)
    opens_in_c("polars", f"scan_{_format}", "0 source", Access.READ)
