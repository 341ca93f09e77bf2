"""Comet's experiments."""

from nbgpu._objects import traits

traits.WRITERS.include("comet_ml", "CommonExperiment Experiment")
