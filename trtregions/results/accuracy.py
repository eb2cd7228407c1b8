"""Assembles the result of `accuracy`, and the accuracy of both sides of `compare`."""

from collections.abc import Sequence

from trtregions.accuracy import faults
from trtregions.accuracy.diagnosis import pair_sites
from trtregions.accuracy.evaluator import Evaluator, reference_for
from trtregions.accuracy.metric import Metric, UserMetric
from trtregions.accuracy.records import Sensitivity
from trtregions.accuracy.sensitivity import Loss, ranked_losses, telling_batches
from trtregions.accuracy.simulator import Simulator
from trtregions.cost.gains import Gains
from trtregions.data.samples import Samples
from trtregions.data.sources import Data
from trtregions.engine.progress import Progress
from trtregions.errors import InputError
from trtregions.findings.sites import group_sites
from trtregions.graph import ops
from trtregions.graph.load import without_functions
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.plan.float_model import FloatModel
from trtregions.plan.half_precision import with_fp16
from trtregions.plan.hidden_activations import restore_activations
from trtregions.plan.lift import lift
from trtregions.plan.plan import Plan
from trtregions.predict.deployed import predicted
from trtregions.results.types import AccuracyReport
from trtregions.targets.target import Target

_BATCHES_FOR_OVERFLOW = 16


def accuracy_report(
    graph: Graph,
    data: Data,
    reference: Graph | None,
    metric: Metric | None,
    target: Target,
    say: Progress,
) -> AccuracyReport:
    """Score a model on all the data, and rank its pairs by the loss that each causes."""
    label = reference.label if reference else None
    samples, plan, own_metric = _opened(graph, data, metric)
    try:
        say("running the float model")
        outputs, plan, notes = reference_for(plan, reference, samples, own_metric)
        say("running the model")
        scores = Evaluator(samples, outputs).score(plan, range(len(samples)))
    except faults.NotFiniteError as error:
        if error.model is not plan.model:
            raise
        remarks = ("The outputs are not finite, so nothing else was measured.",)
        return AccuracyReport(
            graph.label, label, None, None, None, 0, [], [], [], error.findings, None, remarks
        )
    say("trying each pair")
    batches = telling_batches(scores)
    losses = ranked_losses(plan, outputs, samples, batches)
    engine = predicted(plan.model.flat_source, target)
    gains = Gains(engine)
    seen = faults.extremes(Simulator.exact(plan), samples, batches[:_BATCHES_FOR_OVERFLOW])
    sites = [
        *faults.overflows(plan.graph, seen, target.allows_fp16),
        *pair_sites(plan, samples, losses, gains.is_needed),
    ]
    return AccuracyReport(
        model=graph.label,
        reference=label,
        accuracy=scores.accuracy,
        top1=scores.agreement,
        metric=own_metric.name if own_metric else None,
        samples=len(scores.by_part),
        outputs=outputs.describe(scores),
        sensitivity=[_of_pairs(plan.model, loss, gains) for loss in losses],
        layers=_of_layers(plan.model, losses, gains),
        findings=group_sites(sites, None),
        gpu=target.likely_gpu.name,
        notes=tuple(notes),
        _attribution=engine,
    )


def accuracy_of_both(
    a: Graph, b: Graph | None, data: Data, reference: Graph | None, metric: Metric | None
) -> tuple[dict[str, float], dict[str, float] | None, list[str]]:
    """Return two models' accuracy, their top-1 agreement, and notes.

    Without `b`, it is `a` in FP16. Without `reference`, that is whichever of the two has no Q/DQ,
    or else `a` without its own.
    """
    if b and (set(b.inputs), set(b.outputs)) != (set(a.inputs), set(a.outputs)):
        raise InputError("With --data, A and B need the same names for their inputs and outputs.")
    floats = (g for g in (a, b) if g and not any(node.op in ops.QDQ for node in g.nodes))
    reference = reference or next(floats, None)
    samples, first, own_metric = _opened(a, data, metric)
    second = lift(b) if b else with_fp16(first.only([]), {})
    outputs, _, notes = reference_for(first, reference, samples, own_metric)
    evaluator, batches = Evaluator(samples, outputs), range(len(samples))
    scores = {"a": evaluator.score(first, batches), "b": evaluator.score(second, batches)}
    top1 = {side: found for side, own in scores.items() if (found := own.agreement) is not None}
    against = reference.label if reference else "A without its Q/DQ"
    notes = [f"Accuracy is against {against}, and has no part in the verdict.", *notes]
    return {side: own.accuracy for side, own in scores.items()}, top1 or None, notes


def _opened(
    graph: Graph, data: Data, metric: Metric | None
) -> tuple[Samples, Plan, UserMetric | None]:
    own_metric = None if metric is None else UserMetric(metric)
    samples = Samples(data, graph, bool(own_metric and own_metric.takes_data))
    sized = without_functions(graph).with_input_shapes(samples.shapes())
    return samples, lift(restore_activations(sized)[0]), own_metric


def _of_pairs(model: FloatModel, loss: Loss, gains: Gains) -> Sensitivity:
    sites = [model.sites[each.site] for each in loss.quantizers]
    readers = (node.name for site in sites for node in site.readers(model.flat_source))
    served = (node for site in sites for node in gains.serves(site))
    qdq = tuple(node.name for site in sites for node in site.nodes)
    return Sensitivity(tuple(dict.fromkeys(readers)), qdq, loss.loss, gains.saved_ms(served))


def _of_layers(model: FloatModel, losses: Sequence[Loss], gains: Gains) -> list[Sensitivity]:
    """Return each layer's loss, which is the sum of its operands' pairs."""
    found: dict[str, tuple[Node, list[Loss]]] = {}
    for loss in (loss for loss in losses if len(loss.quantizers) == 1):
        for layer in model.sites[loss.quantizers[0].site].layers(model.flat_source):
            found.setdefault(layer.name, (layer, []))[1].append(loss)
    layers = []
    for name, (layer, own) in found.items():
        sites = [model.sites[loss.quantizers[0].site] for loss in own]
        qdq = tuple(node.name for site in sites for node in site.nodes)
        saved_ms = gains.saved_ms([layer] if layer in gains.serves(sites[0]) else [])
        layers.append(Sensitivity((name,), qdq, sum(loss.loss for loss in own), saved_ms))
    return sorted(layers, key=lambda layer: -layer.loss)
