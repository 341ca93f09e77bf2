"""The files in which Hugging Face's `datasets` caches what it has loaded or mapped."""

from nbgpu._files.library_files import OWNERS

OWNERS.update(f"datasets.{name}" for name in ("builder", "download", "fingerprint", "load"))
OWNERS.update(
    f"datasets.arrow_dataset:{name}" for name in ("map", "_map_single", "_select_with_indices_mapping")
)
