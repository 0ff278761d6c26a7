"""Shrinking a failing set of nodes to the smallest ones that fail by themselves."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Generic, TypeVar

_T = TypeVar("_T", bound=Hashable)
LARGEST_GROUP = 40
"""No fusion is larger. A set that cannot be made smaller than this fails by the sum of small errors."""


class Search(Generic[_T]):
    """`fails` builds the items, which are in the order that they run, as one part."""

    def __init__(self, fails: Callable[[tuple[_T, ...]], bool]) -> None:
        self.fails = functools.cache(fails)
        self.suspects: tuple[_T, ...] = ()
        """The smallest failing set that has not been resolved."""

    def culprits(self, items: Sequence[_T], are_many: bool = False) -> Iterator[tuple[_T, ...]]:
        """Each is taken out, and the rest is tried again until it passes."""
        rest = tuple(items)
        while rest and self.fails(rest):
            for group in self._within(rest, are_many):
                self.suspects = ()
                rest = tuple(item for item in rest if item not in group)
                yield group
            are_many = True

    def _within(self, items: tuple[_T, ...], are_many: bool) -> Iterator[tuple[_T, ...]]:
        """Where a second culprit has shown that there may be many, both halves are searched."""
        self.suspects, middle, is_found = items, len(items) // 2, False
        for half in (items[:middle], items[middle:]) if middle else ():
            if (are_many or not is_found) and self.fails(half):
                is_found = True
                yield from self._within(half, are_many)
        if not is_found:
            yield self._smallest(self._across(items, middle))

    def _across(self, items: tuple[_T, ...], middle: int) -> tuple[_T, ...]:
        """The halves pass, so the fault needs nodes of both, which most likely lie near the cut."""
        reach = 2
        while 2 * reach < len(items):
            if self.fails(window := items[middle - reach : middle + reach]):
                return window
            reach *= 2
        return items

    def _smallest(self, items: tuple[_T, ...]) -> tuple[_T, ...]:
        size = len(items) // 4 or 1
        while size and (len(items) <= LARGEST_GROUP or size >= len(items) // 16):
            start = 0
            while start < len(items):
                if (rest := items[:start] + items[start + size :]) and self.fails(rest):
                    self.suspects = items = rest
                else:
                    start += size
            size //= 2
        return items
