"""Puts a `with` block around each import that a worker's main thread makes, to see what it does."""

import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

Block = Callable[[str], AbstractContextManager[None]]


def watch_imports(block: Block) -> None:
    """Run imports and reloads inside `block(name)`. The imports that a module makes count as part of it."""
    machinery, thread, is_inside = sys.modules["_frozen_importlib"], threading.get_ident(), False

    # A finder on `sys.meta_path` would learn when an import begins, but not when it ends.
    def wrap(function: str, name_of: Callable[[Any], str | None]) -> None:
        original = getattr(machinery, function)

        def watched(subject: Any, *args: Any, **keywords: Any) -> Any:
            nonlocal is_inside
            if is_inside or threading.get_ident() != thread or (name := name_of(subject)) is None:
                return original(subject, *args, **keywords)
            installed, is_inside = getattr(machinery, function), True
            setattr(machinery, function, original)  # Nested imports get no frame of this function.
            try:
                with block(name):
                    return original(subject, *args, **keywords)
            finally:
                is_inside = False
                setattr(machinery, function, installed)

        # Tracebacks and warnings pass over the frames of that file, and so point at the user's line.
        watched.__code__ = watched.__code__.replace(co_filename=original.__code__.co_filename)
        setattr(machinery, function, watched)

    wrap("_find_and_load", lambda name: None if name in sys.modules else name)
    wrap("_exec", lambda spec: spec.name)
