"""Infers a model's task from its graph and its values, or reads its outputs as the user says."""

from collections.abc import Sequence
from typing import NamedTuple

from trtregions.errors import InputError
from trtregions.metrics.examples import Examples
from trtregions.metrics.sets import Table, find_sets
from trtregions.metrics.tasks.class_outputs import class_output, has_head, read_as
from trtregions.metrics.tasks.detections import DetectionTask
from trtregions.metrics.tasks.detectors import find_detector
from trtregions.metrics.tasks.labels import ClassOutput, LabelTask

Task = LabelTask | DetectionTask
_NEEDS = {
    "classes": "class scores or labels",
    "tokens": "class scores or labels",
    "masks": "scores or labels for many positions",
    "detections": "rows of boxes with scores, or a heat map beside maps",
}


class Meaning(NamedTuple):
    """What a model's outputs are."""

    task: Task | None = None
    class_outputs: Sequence[ClassOutput] = ()  # also those that the task does not read
    sets: Sequence[Table] = ()


def meaning_of(examples: Examples, asked: str) -> Meaning:
    """Return what the outputs mean. `asked` is the value of --task."""
    if asked == "values":
        return Meaning()
    sets, names = find_sets(examples), list(examples.samples[0])
    if asked in ("auto", "detections"):
        if detector := find_detector(examples, sets, is_asked=asked != "auto"):
            return Meaning(detector, _class_logits(detector, examples), sets)
        if asked != "auto":
            raise _unfit(asked, examples)
    found = [each for name in names if (each := class_output(examples, name))]
    if asked == "auto":
        kinds = (k for k in ("tokens", "masks", "classes") if any(e.kind == k for e in found))
        kind = next(kinds, None)
        task = LabelTask(kind, [each for each in found if each.kind == kind]) if kind else None
        return Meaning(task, found, sets)
    # Any head with as many axes as a likely one may be read in the same way.
    known = {each.name: each.kind for each in found}
    order = sorted(names, key=lambda name: (known.get(name) != asked, name not in known))
    if not (read := [each for name in order if (each := read_as(asked, examples, name))]):
        raise _unfit(asked, examples)
    rank = examples.samples[0][read[0].name].ndim
    heads = [n for n in names if has_head(examples, n) and examples.samples[0][n].ndim == rank]
    chosen = [read[0], *(e for e in read[1:] if known.get(e.name) == asked or e.name in heads)]
    others = [each for each in found if all(each.name != own.name for own in chosen)]
    return Meaning(LabelTask(asked, chosen), [*chosen, *others], sets)


def _class_logits(detector: DetectionTask, examples: Examples) -> list[ClassOutput]:
    """Return the output that is all logits of a Softmax, as DETR's is."""
    layout = detector.layout
    return [
        ClassOutput(name, "classes", detector.reason, "logits", len(span), axis)
        for name, span in layout.spans.items()
        if layout.activation == "softmax" and span == layout.scores
        for axis, size in enumerate(examples.samples[0][name].shape)
        if size > 1 and axis != layout.table.axes[name]
    ][:1]


def _unfit(asked: str, examples: Examples) -> InputError:
    shapes = ", ".join(f"{name} {array.shape}" for name, array in examples.samples[0].items())
    return InputError(
        f"--task {asked} needs an output of {_NEEDS[asked]}, and none looks so: {shapes}. "
        "Choose another task, or judge the outputs with --metric."
    )
