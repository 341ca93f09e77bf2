"""Runs a body that has a top-level `await`."""

import asyncio
import functools
from typing import Any


def wait_for(coroutine: Any) -> object:
    loop = _loop()
    earlier = asyncio.all_tasks(loop)
    try:
        return loop.run_until_complete(coroutine)
    except BaseException:
        # What an interrupted or failed item leaves waiting would go on during the next one.
        if left := asyncio.all_tasks(loop) - earlier:
            for task in left:
                task.cancel()
            loop.run_until_complete(asyncio.wait(left, timeout=1))
        raise


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for all items, since what a setup cell has made may be tied to it."""
    return asyncio.new_event_loop()
