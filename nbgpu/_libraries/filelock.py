"""filelock's files, which are there to be shared."""

from nbgpu._files.library_files import OWNERS

OWNERS.add("filelock")
