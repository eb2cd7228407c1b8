"""Defines what the page of `tune` or `quantize` draws."""

from collections.abc import Sequence
from typing import NamedTuple

from trtregions.match.attribution import Attribution
from trtregions.search.history import Point


class SearchPicture(NamedTuple):
    """The engines before and after a search, and the models that it weighed on the way."""

    before: Attribution | None
    after: Attribution
    points: Sequence[Point]
    floor: float | None
