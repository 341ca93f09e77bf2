"""Runs a cell with whole loops: sends their passes to the workers, and replays their bookkeeping in order."""
