"""Arrow's data, which nobody can change, and its writers."""

from nbgpu._objects import traits
from nbgpu._objects.kinds import KINDS, Kind

KINDS.add("pyarrow", "Array ChunkedArray Table RecordBatch Schema DataType Scalar", Kind.INERT)
traits.WRITERS.include("pyarrow", "ParquetWriter")
