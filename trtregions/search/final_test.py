"""Measures the model that a search chose, once, on the samples that steered nothing."""

import math
from typing import NamedTuple

from trtregions.accuracy.evaluator import Evaluator
from trtregions.data.split import TEST_SHARE
from trtregions.errors import AccuracyError
from trtregions.metrics.scores import Scores
from trtregions.plan.plan import Plan
from trtregions.search.floor import Demand, Floor
from trtregions.text.phrases import count, rounded_down


class FinalTest(NamedTuple):
    """The figures that are reported, and how well they show the floor."""

    scores: Scores
    is_held_out: bool  # False where the data is a single batch, which had to serve for all
    missed: str | None = None  # a floor that the figure is below, if by no more than chance
    too_few: str | None = None  # a floor that the figure meets, and its bound does not
    samples_needed: int | None = None  # in all, to show that floor


def final_test(written: Plan, evaluator: Evaluator, floor: Floor | None) -> FinalTest:
    """Run the model as it will be written. Raise an AccuracyError if it clearly misses a floor."""
    scores = evaluator.test(written)
    if not evaluator.split.test:
        return FinalTest(scores, is_held_out=False)
    demands, tests = floor.demands(scores) if floor else [], len(scores.by_part)
    on = f"on the {count(tests, 'test sample')}"
    for demand in demands:
        if (most := demand.figure.upper()) is not None and most < demand.least:
            raise AccuracyError(
                f"{demand.label} was met on the samples that the search used, but not {on}: "
                f"{demand.name} is {demand.figure.mean:.6g} there. No model was written. Give "
                "more data, of all the kinds that the model will meet, or ask for a higher floor."
            )
    if floor and (worst := floor.missed(scores)):
        missed = (
            f"{worst.label} is missed {on}: {worst.name} is {worst.figure.mean:.4f}. The search "
            "met it on its own samples, and so few cannot tell which holds."
        )
        is_count = worst.figure.counts is not None
        if total := is_count and _samples_for(worst._replace(figure=worst.figure.perfect()), tests):
            return FinalTest(
                scores, True, f"{missed} It takes at least {total:,} in all.", None, total
            )
        return FinalTest(scores, True, f"{missed} Give more data before you ship.")
    unproven = [d for d in demands if not d.is_usual and not _is_shown(d)]
    if not unproven:
        return FinalTest(scores, True)
    demand = max(unproven, key=lambda d: d.figure.needed_for(d.least) or math.inf)
    return FinalTest(scores, True, None, *_too_few(demand, tests))


def _is_shown(demand: Demand) -> bool:
    low = demand.figure.lower()
    return low is not None and low >= demand.least


def _too_few(demand: Demand, tests: int) -> tuple[str, int | None]:
    """Say that a floor is not shown, and how many samples in all would show it."""
    low = demand.figure.lower()
    shown = "no bound" if low is None else f"a bound of {rounded_down(low, '.4f')} on {demand.name}"
    text = f"Too few samples to show {demand.label}: the test on {tests} gives {shown}."
    if not (total := _samples_for(demand, tests)):
        return f"{text} No number of such samples would, so ask for less.", None
    amount = "at least" if low is None else "about"
    return f"{text} It would take {amount} {total:,} samples in all.", total


def _samples_for(demand: Demand, tests: int) -> int | None:
    """Return how much data has a test share large enough to show a demand."""
    needed = demand.figure.needed_for(demand.least)
    return needed and math.ceil(needed * tests / len(demand.figure.values) / TEST_SHARE)
