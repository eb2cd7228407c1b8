"""Converts a plan's FP32 nodes to FP16 or BF16, except those whose kind or values need FP32."""

from collections.abc import Container

from trtregions.accuracy.fp32_nodes import needs_fp32
from trtregions.accuracy.growth import at_largest_shapes
from trtregions.engine.command import typing_flags
from trtregions.engine.input_shapes import largest_shapes, shape_ranges
from trtregions.errors import InputError
from trtregions.graph import ops
from trtregions.graph.model import Graph
from trtregions.plan.half_precision import with_halves
from trtregions.plan.plan import Plan
from trtregions.qdq.formats import FP16
from trtregions.search.builds import Built
from trtregions.search.context import Context


def in_16_bits(plan: Plan, protected: Container[str], context: Context, dtype: str = FP16) -> Plan:
    """Convert a plan, so that nothing overflows at any shape of the profile."""
    if dtype != FP16:  # BF16 has FP32's range.
        return with_halves(plan, needs_fp32(plan, None, protected), dtype)
    if not (evaluator := context.evaluator):
        return with_halves(plan, needs_fp32(plan, {}, protected))
    seen = evaluator.extremes(plan)
    largest = largest_shapes(shape_ranges(plan.model.source, context.builds.options))
    try:
        seen = at_largest_shapes(seen, lambda: evaluator.exact(plan), evaluator.samples, largest)
    except InputError:
        context.warnings.append(
            "The model does not run on repeated samples, so FP16's range was checked only up to "
            "the data's sizes. Add a sample of the largest shape."
        )
    return with_halves(plan, needs_fp32(plan, seen, protected))


def is_mixed_already(graph: Graph) -> bool:
    """Tell whether nothing is FP32, or whoever made the layers FP16 left the rest on purpose."""
    computing = graph.working_nodes((ops.COMPUTES | ops.HEAVY | {"Einsum", "Attention"}) - ops.CAST)
    types = {graph.dtype(node.output) for node in graph.working_nodes(ops.CONV_MATMUL)}
    has_fp32 = any(graph.dtype(node.output) == "fp32" for node in computing)
    return not has_fp32 or not types.isdisjoint({"fp16", "bf16"})


def nodes_to_pin(built: Built, context: Context) -> list[str]:
    """Return the nodes that must stay in FP32, if the build's flags let TensorRT narrow them."""
    plan = built.plan
    if "--fp16" not in typing_flags(built.lowered.model, built.options, built.engine.target):
        return []
    if not plan.fp32_reasons and not plan.float_types:
        plan = in_16_bits(plan, (), context)
    nodes = map(plan.model.node, plan.fp32_reasons)
    written = built.lowered.graph.by_name
    return [n.name for n in nodes if plan.graph.dtype(n.output) == "fp32" and n.name in written]
