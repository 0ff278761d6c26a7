"""Shrinking a failing set of nodes to the smallest sets that fail by themselves."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Generic, TypeVar

_T = TypeVar("_T", bound=Hashable)

LARGEST_GROUP = 40
"""No fusion is larger. A set that cannot be made smaller than this fails by the sum of small errors."""


class Search(Generic[_T]):
    """A bisection that also finds groups. `fails` builds the given items, which are in execution order, as one part."""

    def __init__(self, fails: Callable[[tuple[_T, ...]], bool]) -> None:
        self.fails = functools.cache(fails)
        self.suspects: tuple[_T, ...] = ()
        """The smallest failing set that has not been resolved."""

    def culprits(self, items: Sequence[_T], expect_many: bool = False) -> Iterator[tuple[_T, ...]]:
        """Yield each culprit. It is then taken out, and the rest is tried again until that passes."""
        rest = tuple(items)
        while rest and self.fails(rest):
            for group in self._bisect(rest, expect_many):
                self.suspects = ()
                rest = tuple(item for item in rest if item not in group)
                yield group
            expect_many = True

    def _bisect(self, items: tuple[_T, ...], expect_many: bool) -> Iterator[tuple[_T, ...]]:
        """Search the first half that fails, or with `expect_many` each half that fails."""
        self.suspects = items
        middle = len(items) // 2
        halves = (items[:middle], items[middle:]) if middle else ()
        has_failing_half = False
        for half in halves:
            if self.fails(half):
                has_failing_half = True
                yield from self._bisect(half, expect_many)
                if not expect_many:
                    break
        if not has_failing_half:
            yield self._minimize(self._window_around(items, middle))

    def _window_around(self, items: tuple[_T, ...], middle: int) -> tuple[_T, ...]:
        """Widen a window around the cut until it fails. Both halves pass, so the fault likely straddles the cut."""
        reach = 2
        while 2 * reach < len(items):
            window = items[middle - reach : middle + reach]
            if self.fails(window):
                return window
            reach *= 2
        return items

    def _minimize(self, items: tuple[_T, ...]) -> tuple[_T, ...]:
        """Remove ever smaller chunks while the rest still fails. Give up early on a set that stays large."""
        size = len(items) // 4 or 1
        while size and (len(items) <= LARGEST_GROUP or size >= len(items) // 16):
            start = 0
            while start < len(items):
                rest = items[:start] + items[start + size :]
                if rest and self.fails(rest):
                    items = rest
                    self.suspects = items
                else:
                    start += size
            size //= 2
        return items
