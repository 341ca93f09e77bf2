"""Runs the passes of a whole loop: records their bookkeeping, and checks what they did to their copies."""
