"""Makes names that nothing in a model has yet."""

from collections.abc import Iterable


class FreshNames:
    """Hands out names that differ from those taken, and from each other."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._counts: dict[str, int] = {}

    def fresh(self, stem: str) -> str:
        """Return `stem` if it is free, and else `stem` with the first free number."""
        name = stem
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name
