"""Has the progress bars around a loop's items count finished passes, though the items are read ahead.

The items are read past each bar, and a log notes what the bar would have seen, and where each pass begins:

    item, PASS, item, PASS, end       # of `for x in tqdm("ab")`

The bars are told of the log only up to the oldest unfinished pass. Each then does its own counting, drawing
and closing, at the points where it would in the plain loop.
"""

import ast
import collections
import functools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

from nbgpu._code.paths import callee_word
from nbgpu._display.cell import Cell
from nbgpu._display.screens import current_screen
from nbgpu._loops.divide import syntax
from nbgpu._objects import traits
from nbgpu._util import libraries

_PASS = None


class Bars:
    """The bars of one loop."""

    def __init__(self) -> None:
        self.keeps_log = True  # for `restart`
        self._log: collections.deque[Callable[[], None] | None] = collections.deque()
        self._told: list[Callable[[], None] | None] = []
        self._finished = 0  # the passes whose end the log has not yet got past
        self._outer: list[_Follower] = []  # of the loop's own heading
        self._inner: list[_Follower] = []  # of the nested loop that is being read
        self._open: list[_Follower] = []
        self._put_back: list[Callable[[], None]] = []
        self._has_any = self._is_closed = False

    def __bool__(self) -> bool:
        return self._has_any

    def take(self, bars: Iterable[Any]) -> None:
        """Have the items read past these bars. `let_go` must follow once the first item has been read."""
        for bar in bars:
            follower = _Follower(bar)
            if put_back := _kind(bar).read_past(bar, functools.partial(self._logged, follower)):
                self._outer.append(follower)
                self._put_back.append(put_back)
                self._has_any = True

    def let_go(self) -> None:
        """Leave those bars to themselves that the first item did not come through."""
        while self._put_back:
            self._put_back.pop()()

    def later(self, function: Any) -> Any:
        """What to call in place of a function in a nested loop's heading.

        A bar draws itself as it is made, so one that this makes is put off until its first pass is due.
        """
        if (items_for := _items_for(function)) is None:
            return function

        def put_off(*arguments: Any, **options: Any) -> Any:
            if (items := items_for(*arguments, **options)) is None:
                return function(*arguments, **options)
            follower = _Follower(make=functools.partial(function, *arguments, **options))
            self._inner.append(follower)
            self._has_any = True
            return self._logged(follower, items)

        return put_off

    def take_inner(self) -> Callable[[], None]:
        """Gives what notes the end of the nested loop whose heading has just been evaluated."""
        followers, self._inner = self._inner, []

        def note_end() -> None:
            for each in followers:
                self._note(functools.partial(self._close, each))

        return note_end

    def note_pass(self) -> None:
        """Note that a pass has been read."""
        if self._has_any:
            self._note(_PASS)

    def note_finished(self) -> None:
        """Note that the oldest pass has finished."""
        if self._has_any:
            self._finished += 1
            self._tell()

    def count_one(self) -> None:
        """Count a pass that has not come through the bars. What was read ahead of it is void."""
        self._log.clear()
        for follower in self._open[-1:]:
            follower.step(has_item=True)

    def close(self) -> None:
        """Close the bars, as the end of the plain loop does, whatever has ended it."""
        self._is_closed = True
        while self._open:
            self._open.pop().close()
        for follower in self._outer:
            follower.bar = None

    def restart(self, bars: Sequence[Any]) -> None:
        """Go through the log again from its start, with these bars in place of the heading's earlier ones."""
        self._log.extendleft(reversed(self._told))
        self._told, self._finished, self._is_closed = [], 0, False
        for follower, bar in zip(self._outer, bars, strict=False):
            follower.bar = bar
        self._tell()

    def _logged(self, follower: "_Follower", items: Iterable[Any]) -> Iterator[Any]:
        has_item, has_ended = (functools.partial(self._step, follower, each) for each in (True, False))
        self._note(functools.partial(self._begin, follower))
        try:
            for item in items:
                self._note(has_item)
                yield item
        except Exception:
            self._note(has_ended)
            raise
        self._note(has_ended)

    def _note(self, event: Callable[[], None] | None) -> None:
        self._log.append(event)
        self._tell()

    def _tell(self) -> None:
        while self._log and not self._is_closed and (self._finished or self._log[0] is not _PASS):
            event = self._log.popleft()
            if self.keeps_log:
                self._told.append(event)
            if event is _PASS:
                self._finished -= 1
            else:
                event()

    def _begin(self, follower: "_Follower") -> None:
        follower.begin()
        self._open.append(follower)

    def _step(self, follower: "_Follower", has_item: bool) -> None:
        follower.step(has_item=has_item)
        if not has_item:
            self._close(follower)

    def _close(self, follower: "_Follower") -> None:
        if follower in self._open:
            self._open.remove(follower)
            follower.close()


class _Follower:
    """Iterates over one bar, whose items are only stand-ins. The bar is given, or made as it begins."""

    def __init__(self, bar: Any = None, make: Callable[[], Any] | None = None) -> None:
        self.bar, self._make = bar, make
        self._steps: Generator[object, None, None] | None = None
        self._has_item = True

    def begin(self) -> None:
        bar = self._make() if self._make else self.bar
        if bar is not None:
            self._steps = _kind(bar).iterate(bar, iter(lambda: self._has_item, False))

    def step(self, *, has_item: bool) -> None:
        self._has_item = has_item
        if self._steps is not None:
            next(self._steps, None)

    def close(self) -> None:
        steps, self._steps = self._steps, None
        if steps is not None:
            steps.close()


def make_room_above(code: Iterable[ast.AST]) -> None:
    """Reserve the panel's place if this code seems to make a bar. Below one, it would cut that in two."""
    libraries.load_imported()
    makers = {name for _, name in traits.BAR_MAKERS}
    calls = (each for each in syntax.walk(*code) if isinstance(each, ast.Call))
    if any(callee_word(each) in makers for each in calls) and isinstance(screen := current_screen(), Cell):
        screen.reserve_for_next()


def without_bar(function: Any) -> Any:
    """What to call in place of a function, so that it gives its items and draws no bar."""
    if (items_for := _items_for(function)) is None:
        return function

    def bare(*arguments: Any, **options: Any) -> Any:
        items = items_for(*arguments, **options)
        return function(*arguments, **options) if items is None else items

    return bare


def _kind(bar: Any) -> traits.Bar:
    kind = traits.BARS.get(type(bar))
    assert kind is not None
    return kind


def _items_for(function: Any) -> Callable[..., Iterable[Any] | None] | None:
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    libraries.load(package)
    return traits.BAR_MAKERS.get((package, getattr(function, "__name__", "")))
