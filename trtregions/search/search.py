"""Runs the one search of `quantize` and `tune`, which differ in where it starts."""

from dataclasses import dataclass
from typing import NamedTuple

from trtregions.calibrate.cache import Cache
from trtregions.metrics.scores import Scores
from trtregions.plan.float_baseline import baseline_plan
from trtregions.plan.plan import Plan
from trtregions.search.accuracy import calibrate_to_floor, restore_accuracy
from trtregions.search.blocks import Blocks
from trtregions.search.builds import Built
from trtregions.search.candidates import Candidates
from trtregions.search.context import Context
from trtregions.search.fp16 import convert_remainder
from trtregions.search.speed import SpeedSearch


@dataclass(frozen=True)
class Start:
    """A search's first plan, and its defaults."""

    plan: Plan
    name: str  # what the progress calls its build
    scores: Scores | None = None  # of `plan`, if it is calibrated and there is data
    cache: Cache | None = None
    blocks: Blocks | None = None  # where the aim is 4 bits, and `plan` is what to fall back on
    is_users: bool = False  # whether someone else chose its pairs and types, so both are in doubt


class Outcome(NamedTuple):
    """Where a search began and ended."""

    first: Built
    best: Built
    scores: Scores | None  # of `best`
    fp16: Built | None  # the model without pairs, if it was timed at the end
    context: Context  # whose judge held the moves for speed
    candidates: Candidates | None = None  # what became of each move; None where none was sought


def search(start: Start, context: Context) -> Outcome:
    """Make a plan as accurate as is due, and then as fast as builds can show."""
    builds, judge, history = context.builds, context.judge, context.history
    has_pairs = bool(start.plan.quantizers)
    times_fp16 = start.is_users and has_pairs and builds.options.time and builds.left > 1
    builds.left -= times_fp16

    if start.plan.is_calibrated:
        first = best = builds.build(start.plan, start.name)
        scores = start.scores
        if judge and scores:
            context = context.starting_from(scores)
            best, scores = restore_accuracy(first, scores, judge.starting_from(scores), context)
    else:
        best, scores = calibrate_to_floor(
            start.plan, start.name, context, start.cache, start.blocks
        )
        first = best
    accurate, context = best, context.starting_from(scores) if scores else context

    context.say.reached(scores.accuracy if scores else None, best.signals())

    candidates = Candidates(context, with_idle_pairs=start.is_users)
    speed = SpeedSearch(context, candidates)
    best = speed.run(best) if has_pairs else best
    if start.is_users and (narrowed := convert_remainder(best, context)) is not best:
        best = speed.run(narrowed) if has_pairs else narrowed
    history.skipped += candidates.still_skipped()

    if judge and best is not accurate:
        scores = judge.evaluator.score(best.plan)
    fp16 = (
        builds.attempt(baseline_plan(first.lowered.model), "the FP16 model") if times_fp16 else None
    )
    return Outcome(first, best, scores, fp16, context, candidates)
