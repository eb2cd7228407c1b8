"""Defines what a user can ask of a region search. It imports nothing heavy."""

from dataclasses import dataclass

from trtregions.errors import InputError
from trtregions.targets.target import COMPILERS

SEARCHES = ("structural", "fusion")


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    """The options of a region search. `None` leaves the choice to the function that takes them."""

    search: str | None = None
    rules: str | None = None
    max_sequence_size: int = 10
    max_steps: int = 10

    def __post_init__(self) -> None:
        if self.search not in (None, *SEARCHES) or self.rules not in (None, *COMPILERS):
            raise InputError(f"The searches are {SEARCHES}, and the rule sets {COMPILERS}.")
        if self.rules and self.search == "structural":
            raise InputError("--rules belongs to the fusion search. Leave out one of the two.")
        if min(self.max_sequence_size, self.max_steps) < 1:
            raise InputError("--max-sequence-size and --max-steps must be at least 1.")
