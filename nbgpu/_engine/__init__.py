"""Joins scheduler, workers and transfer into running calls."""
