"""`tune`: a model with better Q/DQ placement."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from trtregions.accuracy.guard import Guard, is_worse
from trtregions.accuracy.lab import Lab
from trtregions.accuracy.measure import Reading
from trtregions.accuracy.metric import Metric
from trtregions.api.editing import (
    floor_for,
    open_builds,
    open_for_editing,
    room_for,
    with_data_shapes,
)
from trtregions.cost.ranking import Meter, judge
from trtregions.data.sources import Data
from trtregions.engine.deployment import target_for
from trtregions.engine.input_shapes import sized
from trtregions.engine.options import BuildOptions
from trtregions.engine.progress import Progress, silent
from trtregions.engine.workspace import workspace
from trtregions.errors import InputError
from trtregions.evidence import build as evidence
from trtregions.files.inputs import PathLike
from trtregions.graph import ops
from trtregions.graph.load import ModelLike, load_graph
from trtregions.graph.model import Graph
from trtregions.graph.save import check_destination, save_model
from trtregions.optimize.healing import Healer, State
from trtregions.optimize.policy import Policy
from trtregions.optimize.remainder import with_fp16_tried
from trtregions.optimize.search import Tuner
from trtregions.optimize.story import Point, Story, tried_points
from trtregions.results.descriptions import describe_deployment
from trtregions.results.types import Tuning
from trtregions.rewrite.float_baseline import float_baseline
from trtregions.search.records import Closeness
from trtregions.text.phrases import listing

_DAMAGED = 0.95
_UNCHECKED = "Accuracy was not checked. Give --calib, and --reference if you have the float model."


@workspace()
def tune(
    model: ModelLike,
    output: PathLike,
    build: BuildOptions | None = None,
    *,
    calib: Data | None = None,
    keep: Sequence[str] = (),
    max_builds: int = 30,
    min_similarity: float | None = None,
    reference: "ModelLike | None" = None,
    min_accuracy: float | None = None,
    metric: Metric | None = None,
    progress: Progress | None = None,
) -> Tuning:
    """Repair and improve a quantized model, keeping only edits that a rebuild shows to help.

    With `calib`, the result is as accurate against `reference` as the model was, or else meets
    `min_accuracy`. Progress is stored beside `output` until the run ends, so the same call resumes.
    """
    options, say, target = build or BuildOptions(), progress or silent, Path(output)
    guarded = {
        "--min-similarity": min_similarity,
        "--reference": reference,
        "--min-accuracy": min_accuracy,
        "--metric": metric,
    }
    if calib is None and (given := [flag for flag, value in guarded.items() if value is not None]):
        raise InputError(f"{given[0]} needs data to run the model on. Give --calib too.")
    original = open_for_editing(model, target, options, max_builds, [calib, metric])
    graph, float_model = original.graph, None if reference is None else load_graph(reference)
    if float_model:
        check_destination(target, float_model)
    if min_accuracy is not None and max_builds < 2 + options.time:
        raise InputError("--min-accuracy needs a build of the restored model. Raise --max-builds.")
    locked = original.locked_nodes([keep] if isinstance(keep, str) else keep)
    if calib is None:
        with_data_shapes(graph, options, None)
    deployment = target_for(options, graph)
    with room_for(graph, target):
        repaired, edits = original.repaired(deployment)
        overruled = [n for edit in edits for n in edit.nodes if graph.by_name[n].output in locked]
        guard = None
        if calib is not None:
            say("running the original model")
            lab = Lab(calib, graph, float_model, metric)
            guard = Guard(lab, graph, floor_for(lab, min_accuracy), min_similarity)
            lab.release()
            if edits:
                _vet_repair(guard, repaired.graph)
        options, notes = with_data_shapes(graph, options, guard.lab if guard else None)
        repaired = repaired._replace(graph=sized(repaired.graph, options))

        if options.backend == "predict":
            evidence.require_buildable(repaired.graph, deployment)
        closing_builds = int(options.time and max_builds > 1)
        builds = open_builds(graph, target, options, deployment, max_builds - closing_builds, say)
        policy, was_repaired = Policy(guard, locked, say), bool(edits)
        start = built = builds.measure(
            repaired.graph, "the repaired model" if edits else "the model"
        )
        current, points = repaired, list[Point]()
        if guard:
            after_repairs = guard.lab.read(repaired.graph) if edits else guard.before
            healer = Healer(guard, builds, policy, locked)
            guard.start_from(after_repairs)
            current, built, reading = healer.heal(State(repaired, start, after_repairs))
            guard.start_from(reading)
            edits += healer.kept
            healed = Point.of("Accuracy restored", built, reading)
            points = [Point.of("Repaired" if was_repaired else "Before", start, after_repairs)]
            points += tried_points(healer.tries, healed)
        tuner = Tuner(current, builds, policy)
        is_quantized = any(node.op in ops.QDQ for node in graph.nodes)
        end = tuner.search(built) if is_quantized else built
        narrowed, unconverted = with_fp16_tried(tuner, end, guard, builds, locked)
        end = tuner.search(narrowed) if is_quantized and narrowed is not end else narrowed
        if not is_quantized:
            notes.append("The model has no Q/DQ to tune. `trtregions quantize` adds them.")
        if options.backend == "predict":
            notes.append("No compiler has built the result. Check it with `trtregions validate`.")
        first, after = Meter(start).whole(), Meter(end).whole()
        baseline = None
        if closing_builds and is_quantized:
            baseline = builds.attempt(float_baseline(repaired.graph, True), "the FP16 model")
        fp16 = Meter(baseline).whole() if baseline else None
        closeness, warnings = None, [_UNCHECKED]
        if guard:
            final = guard.lab.read(tuner.current.graph) if tuner.kept else reading
            closeness = _closeness(guard, tuner.current.graph, final)
            warnings = _warnings(guard, final)
            notes += guard.lab.notes
            points += [Point.of("FP16", baseline, None)] if baseline else []
            points.append(Point.of("After", end, final))
        if overruled:
            names = listing(list(dict.fromkeys(overruled)), 3)
            warnings.append(f"TensorRT cannot build {names} unrepaired, so --keep did not hold.")
        if first.low_precision_ops and not after.low_precision_ops:
            warnings.append("No Conv or MatMul is left in 8 bits.")
        save_model(tuner.current.model, target, graph)
        builds.journal.close()
    return Tuning(
        model=graph.label,
        output=str(target),
        evidence=dataclasses.replace(
            end.engine.evidence, cached=False, notes=(*end.engine.evidence.notes, *notes)
        ),
        timed=options.time,
        builds=builds.made,
        edits=edits + tuner.kept,
        skipped=policy.still_skipped() + unconverted,
        before=None if was_repaired else first,
        repaired=first if was_repaired else None,
        after=after,
        fp16=fp16,
        fp16_verdict=judge(after, fp16).winner if fp16 else None,
        similarity=closeness.to_original if closeness else None,
        closeness=closeness,
        deployment=describe_deployment(end),
        accuracy=closeness.to_float_after if closeness else None,
        reference=float_model.label if float_model else None,
        warnings=tuple(warnings),
        _story=Story(start, end, points, guard.limit if guard else None),
    )


def _vet_repair(guard: Guard, repaired: Graph) -> None:
    least = guard.min_similarity
    if least is not None and (found := guard.similarity(repaired)) < least:
        raise InputError(
            f"The repairs that TensorRT needs bring the outputs' similarity to {found:.4f}, "
            f"below --min-similarity {least:g}. Lower that limit, or quantize the float "
            "model symmetrically."
        )


def _closeness(guard: Guard, graph: Graph, final: Reading) -> Closeness:
    return Closeness(
        limit=guard.limit if guard.min_similarity is None else guard.min_similarity,
        to_original=guard.similarity(graph),
        to_float_before=guard.before.accuracy,
        to_float_after=final.accuracy,
        top1_before=guard.before.agreement,
        top1_after=final.agreement,
        samples=len(final.scores),
        least_accuracy=guard.limit,
    )


def _warnings(guard: Guard, final: Reading) -> list[str]:
    before, found = guard.before, []
    change = f"from {before.accuracy:.4f} to {final.accuracy:.4f}"
    if before.agreement is not None:
        change += f", and top-1 agreement from {before.agreement:.1%} to {final.agreement:.1%}"
    if guard.floor and is_worse(final, before):
        found.append(f"Accuracy went {change}, as --min-accuracy {guard.limit:g} allows.")
    elif is_worse(final, before):
        found.append(
            f"The repairs that TensorRT needs cost accuracy that new scales did not win back: it "
            f"went {change}. --min-accuracy returns layers to float until a floor is met."
        )
    elif not guard.floor and final.metric is None and final.accuracy < _DAMAGED:
        found.append(
            f"The model is far from its float version, at an accuracy of {final.accuracy:.4f}. "
            "`trtregions accuracy` names the cause, and --min-accuracy mends what Q/DQ has cost."
        )
    if len(guard.lab.samples) == 1:
        found.append("The data is one batch, so no sample was held out. Give more.")
    return found
