"""A file descriptor that can be part of a message."""

import os
import weakref


class Descriptor:
    """Owns a descriptor, and closes it when dropped. A channel hands the other process its own copy."""

    def __init__(self, number: int) -> None:
        self.number = number
        weakref.finalize(self, os.close, number).atexit = False
