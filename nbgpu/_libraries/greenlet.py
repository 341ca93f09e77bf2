"""Greenlets, which cannot be switched to from another thread."""

from nbgpu._objects import traits

traits.THREAD_BOUND_PACKAGES.add("greenlet")
