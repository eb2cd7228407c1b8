"""Assembles the result of `tune`."""

from dataclasses import replace
from pathlib import Path

from trtregions.cost import ranking
from trtregions.cost.difference import difference
from trtregions.engine.deployment import half_types
from trtregions.graph import ops
from trtregions.metrics.scores import Scores
from trtregions.plan.half_precision import with_halves
from trtregions.qdq.pairs import commonest_format
from trtregions.results.descriptions import describe_deployment
from trtregions.results.edits import with_pairs
from trtregions.results.search_picture import SearchPicture
from trtregions.results.shipping import command_notes, time_sentence
from trtregions.results.tasks import describe_task, task_warnings
from trtregions.results.tested import describe_test
from trtregions.results.types import Tuning
from trtregions.search.builds import Built
from trtregions.search.forecast import forecast
from trtregions.search.from_quantized import Tuned
from trtregions.search.history import Point
from trtregions.search.judge import Judge, is_worse
from trtregions.search.records import Closeness, Ship
from trtregions.text.phrases import listing

_DAMAGED = 0.95
_UNCHECKED = "Accuracy was not checked. Give --calib, and --reference if you have the float model."


def tuning_result(tuned: Tuned, output: Path) -> Tuning:
    """Compare the model that a search ended with to the one that it was given."""
    finished, test = tuned.finished, tuned.finished.test
    first, best, scores, fp16, context, _ = finished.outcome
    judge, history, source = context.judge, context.history, first.plan.model.source
    before, after, notes = (
        first.signals(),
        best.signals(),
        [*history.notes, *command_notes(finished)],
    )
    if not any(node.op in ops.QDQ for node in first.plan.model.flat_source.nodes):
        notes.append("The model has no Q/DQ to tune. `trtregions quantize` adds them.")
    tested = describe_test(test, judge)
    closeness, task_before, warnings, points = None, None, [_UNCHECKED], []
    if judge and scores and test and (old := tuned.test_before):
        reference, new = judge.evaluator.reference, test.scores
        closeness = _closeness(replace(judge, before=old, start=new), tuned)
        task_before = describe_task(reference, old, test.is_held_out)
        warnings = [*tested.warnings, *_accuracy_warnings(judge, scores, old, new)]
        warnings += task_warnings(tested.task) if not judge.floor and not new.metric else []
        label = "Repaired" if tuned.was_repaired else "Before"
        points = [
            Point.of(label, first.engine, tuned.first_scores if tuned.was_repaired else old),
            *history.points,
        ]
        points += [Point.of("FP16", fp16.engine, None)] if fp16 else []
        points.append(Point.of("After", best.engine, new))
    if tuned.overruled:
        names = listing(list(dict.fromkeys(tuned.overruled)), 3)
        warnings.append(f"TensorRT cannot build {names} unrepaired, so --keep did not hold.")
    if before.low_precision_ops and not after.low_precision_ops:
        warnings.append("No Conv or MatMul is left in 8 bits.")
    evidence = best.engine.engine.evidence
    return Tuning(
        model=source.label,
        output=str(output),
        evidence=replace(evidence, cached=False, notes=(*evidence.notes, *notes)),
        timed=context.builds.options.time,
        builds=context.builds.made,
        edits=with_pairs(history.kept, first, best),
        skipped=list(dict.fromkeys(history.skipped)),
        before=None if tuned.was_repaired else before,
        repaired=before if tuned.was_repaired else None,
        after=after,
        fp16=fp16.signals() if fp16 else None,
        fp16_verdict=ranking.judge(after, fp16.signals()).winner if fp16 else None,
        similarity=tuned.similarity,
        closeness=closeness,
        deployment=describe_deployment(best.engine),
        accuracy=tested.accuracy,
        reference=tuned.reference,
        task_before=task_before,
        warnings=(*warnings, *history.warnings, *filter(None, [tested.too_few])),
        accuracy_low=tested.low,
        task=tested.task,
        min_agreement=tested.min_agreement,
        samples_needed=tested.samples_needed,
        ship=Ship(*_against_fp16(best, fp16), finished.command),
        _too_few=tested.too_few,
        _picture=SearchPicture(
            first.engine, best.engine, points, judge.least_accuracy if judge else None
        ),
    )


def _against_fp16(best: Built, fp16: Built | None) -> tuple[str, str]:
    """Return the result's precision, and a sentence on its time. FP16 is predicted unless timed."""
    graph, target = best.engine.graph, best.engine.target
    if not best.plan.quantizers:
        precision = next(iter(half_types(graph)), "fp32")
        return precision, "The model has no Q/DQ, so there is nothing to compare with FP16."
    precision = commonest_format(graph).name
    if fp16:
        rival = fp16.engine
    else:
        halved = with_halves(best.plan.only([]), best.plan.fp32_reasons)
        rival = replace(forecast(halved, target).engine, target=target)
    found = difference(best.engine, rival, (precision.upper(), "FP16"))
    if found.verdict.basis == "counts" and not found.estimate:
        return precision, "Only a timing can compare it with FP16. Give --time."
    return precision, time_sentence(found, precision.upper())


def _closeness(judge: Judge, tuned: Tuned) -> Closeness:
    """Describe a judge whose `before` and `start` are the two models' test scores."""
    before, final = judge.before, judge.start
    assert before and final and tuned.similarity is not None
    return Closeness(
        limit=judge.least_accuracy if judge.min_similarity is None else judge.min_similarity,
        to_original=tuned.similarity,
        to_float_before=before.accuracy,
        to_float_after=final.accuracy,
        top1_before=before.agreement,
        top1_after=final.agreement,
        samples=len(final.by_part),
        least_accuracy=judge.least_accuracy,
    )


def _accuracy_warnings(judge: Judge, searched: Scores, before: Scores, final: Scores) -> list[str]:
    """Explain a loss. `searched` is on the search's samples, and the others on the test samples."""
    assert judge.before
    change = f"from {before.accuracy:.4f} to {final.accuracy:.4f}"
    if before.agreement is not None:
        change += f", and top-1 agreement from {before.agreement:.1%} to {final.agreement:.1%}"
    if not is_worse(final, before):
        if judge.floor or final.metric or final.accuracy >= _DAMAGED:
            return []
        return [
            f"The model is far from its float version, at an accuracy of {final.accuracy:.4f}. "
            "`trtregions accuracy` names the cause, and --min-accuracy mends what Q/DQ has cost."
        ]
    if judge.min_accuracy is not None:
        return [f"Accuracy went {change}, as --min-accuracy {judge.min_accuracy:g} allows."]
    if is_worse(searched, judge.before):
        return [
            f"The repairs that TensorRT needs cost accuracy that new scales did not win back: it "
            f"went {change}. --min-accuracy returns layers to float until a floor is met."
        ]
    return [
        f"On the test samples accuracy went {change}, though it held on those that the search "
        "used. Give more data before you ship."
    ]
