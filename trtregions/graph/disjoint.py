"""Defines disjoint sets (union-find)."""

from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

_T = TypeVar("_T", bound=Hashable)


class DisjointSets(Generic[_T]):
    """A union-find structure. An item that was never joined is a set of its own."""

    def __init__(self) -> None:
        self._parents: dict[_T, _T] = {}

    def of(self, item: _T) -> _T:
        """Return the member that represents the set of `item`."""
        while (parent := self._parents.get(item, item)) != item:
            self._parents[item] = self._parents.get(parent, parent)
            item = self._parents[item]
        return item

    def join(self, items: Iterable[_T]) -> None:
        """Merge the sets of all `items` into one."""
        leaders = [self.of(item) for item in items]
        self._parents.update(dict.fromkeys(leaders[1:], leaders[0]) if leaders else {})
