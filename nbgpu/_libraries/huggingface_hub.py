"""The cache of Hugging Face's hub, wherever it lies."""

from nbgpu._files.library_files import OWNERS

OWNERS.update(f"huggingface_hub.{name}" for name in ("file_download", "_snapshot_download", "_local_folder"))
