"""The writers of jsonlines."""

from nbgpu._objects import traits

traits.WRITERS.include("jsonlines", "Writer")
