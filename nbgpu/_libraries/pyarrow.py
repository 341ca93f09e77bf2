"""Arrow's data, which nobody can change, and its writers and readers, which open files in C++."""

from typing import Any

from nbgpu._files.in_c import opens_in_c
from nbgpu._files.uses import Access
from nbgpu._objects import traits
from nbgpu._objects.kinds import KINDS, Kind

KINDS.add("pyarrow", "Array ChunkedArray Table RecordBatch Schema DataType Scalar", Kind.INERT)
traits.WRITERS.include("pyarrow", "ParquetWriter")


def _access(path: object, mode: str = "r", *args: Any, **keywords: Any) -> Access:
    return {"w": Access.SAVE, "a": Access.APPEND}.get(mode[:1], Access.READ)


opens_in_c("pyarrow", "OSFile", "0 path", _access)
opens_in_c("pyarrow.csv", "write_csv", "1 output_file", Access.SAVE)
opens_in_c("pyarrow.csv", "read_csv", "0 input_file", Access.READ)
opens_in_c("pyarrow.parquet", "ParquetWriter.__init__", "1 where", Access.SAVE)
opens_in_c("pyarrow.parquet", "ParquetFile.__init__", "1 source", Access.READ)
opens_in_c("pyarrow.parquet", "ParquetDataset.__init__", "1 path_or_paths", Access.READ)
opens_in_c("pyarrow.feather", "write_feather", "1 dest", Access.SAVE)
opens_in_c("pyarrow.feather", "read_table", "0 source", Access.READ)
