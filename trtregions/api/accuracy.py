"""`accuracy`: the loss against the float model, and the pairs that cause it."""

from collections.abc import Sequence

from trtregions.accuracy import faults
from trtregions.accuracy.diagnosis import pair_sites
from trtregions.accuracy.lab import Lab
from trtregions.accuracy.metric import Metric
from trtregions.accuracy.records import Sensitivity
from trtregions.accuracy.sensitivity import Loss, site_losses, telling_batches
from trtregions.cost.gains import Gains
from trtregions.data.sources import Data
from trtregions.engine.deployment import target_for
from trtregions.engine.options import BuildOptions
from trtregions.engine.progress import Progress, silent
from trtregions.errors import InputError
from trtregions.findings.sites import group_sites
from trtregions.graph import ops
from trtregions.graph.load import ModelLike, load_graph
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.predict.deployed import predicted
from trtregions.results.types import AccuracyReport
from trtregions.rewrite.float_baseline import float_baseline

_BATCHES_FOR_OVERFLOW = 16


def measure_accuracy(
    model: ModelLike,
    data: Data,
    reference: "ModelLike | None" = None,
    *,
    metric: Metric | None = None,
    gpu: str | None = None,
    sm: int | None = None,
    progress: Progress | None = None,
) -> AccuracyReport:
    """Run `model` on the CPU against `reference`, and rank its pairs by the loss that each causes.

    Without `reference` it is `model` with no Q/DQ. `gpu` or `sm` is for the estimates of time.
    """
    graph, say = load_graph(model), progress or silent
    original = None if reference is None else load_graph(reference)
    target = target_for(BuildOptions(backend="predict", gpu=gpu, sm=sm), graph)
    label = original.label if original else None
    try:
        say("running the float model")
        lab = Lab(data, graph, original, metric)
        say("running the model")
        reading = lab.read(graph, lab.everything)
    except faults.NotFiniteError as error:
        if error.graph is original:
            raise
        notes = ("The outputs are not finite, so nothing else was measured.",)
        return AccuracyReport(
            graph.label, label, None, None, None, 0, [], [], [], error.findings, None, notes
        )
    say("trying each pair")
    batches = telling_batches(reading)
    losses = site_losses(lab.exact, lab.yardstick, lab.samples, batches)
    sized = lab.model.with_input_shapes(lab.samples.shapes())
    engine = predicted(sized, target)
    gains = Gains(engine)
    seen = lab.extremes(batches[:_BATCHES_FOR_OVERFLOW])
    sites = [
        *faults.overflows(lab.model, seen, target.allows_fp16),
        *pair_sites(lab, losses, gains.is_needed),
    ]
    return AccuracyReport(
        model=graph.label,
        reference=label,
        accuracy=reading.accuracy,
        top1=reading.agreement,
        metric=lab.yardstick.metric.name if lab.yardstick.metric else None,
        samples=len(reading.scores),
        outputs=lab.yardstick.describe(reading),
        sensitivity=[_of_pair(sized, loss, gains) for loss in losses],
        layers=_of_layers(sized, losses, gains),
        findings=group_sites(sites, None),
        gpu=target.likely_gpu.name,
        notes=tuple(lab.notes),
        _attribution=engine,
    )


def accuracy_of_both(
    a: Graph, b: Graph | None, data: Data, reference: "ModelLike | None", metric: Metric | None
) -> tuple[dict[str, float], dict[str, float] | None, list[str]]:
    """Their accuracy, their top-1 agreement, and notes. Without `b`, it is `a` in FP16."""
    if reference is None:
        floats = (g for g in (a, b) if g and not any(node.op in ops.QDQ for node in g.nodes))
        original = next(floats, None)
    else:
        original = load_graph(reference)
    lab = Lab(data, a, original, metric)
    if b is None:
        b = float_baseline(lab.model.with_input_shapes(lab.samples.shapes()), True)
    elif (set(b.inputs), set(b.outputs)) != (set(a.inputs), set(a.outputs)):
        raise InputError("With --data, A and B need the same names for their inputs and outputs.")
    readings = {"a": lab.read(a, lab.everything), "b": lab.read(b, lab.everything)}
    top1 = {side: found for side, r in readings.items() if (found := r.agreement) is not None}
    against = original.label if original else "A without its Q/DQ"
    notes = [f"Accuracy is against {against}, and has no part in the verdict.", *lab.notes]
    return {side: reading.accuracy for side, reading in readings.items()}, top1 or None, notes


def _of_pair(graph: Graph, loss: Loss, gains: Gains) -> Sensitivity:
    readers = (node for site in loss.sites for node in site.readers(graph))
    served = (node for site in loss.sites for node in gains.serves(site))
    qdq = tuple(node.name for site in loss.sites for node in site.nodes)
    names = tuple(dict.fromkeys(node.name for node in readers))
    return Sensitivity(names, qdq, loss.loss, gains.saved_ms(served))


def _of_layers(graph: Graph, losses: Sequence[Loss], gains: Gains) -> list[Sensitivity]:
    """A layer's loss is the sum of its operands' pairs."""
    found: dict[str, tuple[Node, list[Loss]]] = {}
    for loss in (loss for loss in losses if len(loss.sites) == 1):
        for layer in loss.sites[0].layers(graph):
            found.setdefault(layer.name, (layer, []))[1].append(loss)
    layers = [
        Sensitivity(
            (name,),
            tuple(node.name for loss in own for node in loss.sites[0].nodes),
            sum(loss.loss for loss in own),
            gains.saved_ms([layer] if layer in gains.serves(own[0].sites[0]) else []),
        )
        for name, (layer, own) in found.items()
    ]
    return sorted(layers, key=lambda layer: -layer.loss)
