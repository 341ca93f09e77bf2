"""Runs the passes of a whole loop: records their bookkeeping, and checks what they did to their copies."""

from nbgpu._objects.kinds import MACHINERY

MACHINERY.append(__name__)  # The user's code may get hold of a method that this package has wrapped.
