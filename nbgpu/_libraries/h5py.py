"""h5py's files, groups and data sets."""

from nbgpu._objects import traits

traits.WRITERS.include("h5py", "HLObject")
