"""Makes the FP16 model that a quantized one has to beat."""

from trtregions.errors import InputError
from trtregions.graph import ops
from trtregions.graph.load import without_functions
from trtregions.graph.model import Graph
from trtregions.graph.subgraphs import flattened
from trtregions.graph.widening import fp32_operators
from trtregions.plan.half_precision import with_halves
from trtregions.plan.lift import lift
from trtregions.plan.lower import lower
from trtregions.plan.plan import Plan
from trtregions.prepare.attention import without_quantized_attention


def baseline_plan(graph: Graph) -> Plan:
    """Return the plan of a model without its pairs, in FP16."""
    return with_halves(_without_pairs(graph), {})


def _without_pairs(graph: Graph) -> Plan:
    return lift(without_quantized_attention(without_functions(graph))).only([])


def float_baseline(graph: Graph, real_weights: bool, builder_narrows: bool) -> Graph:
    """Return a quantized model without its pairs, in FP16.

    Where the builder narrows an FP32 model, it does so here too, so that no Cast counts against it.
    """
    if not any(node.op in ops.QDQ for node in flattened(graph).nodes):
        raise InputError(
            f"{graph.label} has no Q/DQ nodes. Give a second model to compare it with."
        )
    if real_weights:
        try:
            graph.constants.require(graph.constants.tensors.values())
        except InputError as error:
            raise InputError(f"{error} Or compare the graphs alone: --no-weights.") from None
    baseline = lower(_without_pairs(graph) if builder_narrows else baseline_plan(graph)).model
    baseline.label = f"{graph.label} without Q/DQ, in FP16"
    return baseline


def with_fp16_remainder(graph: Graph) -> Graph | None:
    """Return a model with its pairs, and all else in FP16. It is None if nothing is FP32."""
    if not fp32_operators(flattened(graph)):
        return None
    return lower(with_halves(lift(without_functions(graph)), {})).model
