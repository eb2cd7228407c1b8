"""Describes the final test of `quantize` and `tune` for their results."""

from typing import NamedTuple

from trtregions.accuracy.records import TaskAgreement
from trtregions.results.tasks import describe_task, sample_warnings
from trtregions.search.final_test import FinalTest
from trtregions.search.judge import Judge

_ONE_BATCH = "The data is one batch, so no sample was held out. Give more."


class Tested(NamedTuple):
    """The figures from the test samples. All are None without data."""

    accuracy: float | None = None
    low: float | None = None
    top1: float | None = None
    samples: int | None = None
    task: TaskAgreement | None = None
    min_agreement: float | None = None
    warnings: tuple[str, ...] = ()
    too_few: str | None = None
    samples_needed: int | None = None


def describe_test(test: FinalTest | None, judge: Judge | None) -> Tested:
    """Return a test's figures. Samples that steered the search give no bound."""
    if not test or not judge:
        return Tested()
    reference, scores = judge.evaluator.reference, test.scores
    demands = judge.floor.demands(scores) if judge.floor else []
    doubts = test.missed, *sample_warnings(reference, scores), not test.is_held_out and _ONE_BATCH
    return Tested(
        accuracy=scores.accuracy,
        low=scores.accuracy_low if test.is_held_out else None,
        top1=scores.agreement,
        samples=len(scores.by_part),
        task=describe_task(reference, scores, test.is_held_out),
        min_agreement=next((each.least for each in demands if each.group is not None), None),
        warnings=tuple(doubt for doubt in doubts if doubt),
        too_few=test.too_few,
        samples_needed=test.samples_needed,
    )
