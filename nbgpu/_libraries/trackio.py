"""Trackio, whose functions log to the current run."""

from nbgpu._objects import traits

traits.TRACKER_MODULES.add("trackio")
