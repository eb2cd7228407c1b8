"""Finds kernels that only copy a tensor, or change its layout or type."""

from collections.abc import Iterator

from trtregions.cost.savings import removed
from trtregions.engine.kernels import Kernel
from trtregions.findings.sites import Site
from trtregions.graph import ops
from trtregions.graph.node import Node
from trtregions.graph.walks import destinations
from trtregions.match.attribution import Attribution
from trtregions.qdq.formats import NVFP4
from trtregions.qdq.pairs import pair_before, scale_key


def copies(attribution: Attribution) -> Iterator[Site]:
    """Find the kernels that only copy, except at the model's edges."""
    graph = attribution.graph
    for kernel in attribution.kernels:
        layer, members = kernel.layer, attribution.members(kernel)
        concat = next((n for n in members if n.op == "Concat"), None)
        at_edge = any(t.name in graph.inputs for t in layer.inputs) or any(
            t.name in graph.outputs for t in layer.outputs
        )
        at_edge |= kernel.id == 0 and not layer.inputs
        if layer.is_reformat and concat:
            yield _concat_copy(attribution, kernel, concat)
        elif layer.is_predicted:
            continue  # Which layouts the builder picks depends on its timing of tactics.
        elif not at_edge and all(n.op in ops.VIEW | ops.CAST for n in members) and layer.only_moves:
            readers = (k for t in layer.outputs for k in attribution.readers.get(t.name, ()))
            reader = next((k for k in readers if k.nodes), None)
            if reader and reader.precision == NVFP4.dtype:
                continue  # Its block scales are always rearranged.
            served = (
                [n for n in attribution.members(reader) if attribution.is_scored(n)]
                if reader
                else []
            )
            types = [{t.dtype for t in side} for side in (layer.inputs, layer.outputs)]
            cause = "type" if all(types) and types[0] != types[1] else "layout"
            place = f" ahead of {served[0].name}" if served else ""
            yield Site(
                "extra-copy",
                cause,
                f"A kernel only changes a tensor's {cause}{place}.",
                "Give both neighbours one precision."
                if cause == "type"
                else "The compiler chose this for alignment or channel order; no Q/DQ causes it.",
                served[:1] or members,
                savings=removed([kernel]),
                severity="note",
            )


def _concat_copy(attribution: Attribution, kernel: Kernel, concat: Node) -> Site:
    graph = attribution.graph
    pairs = [pair for tensor in concat.inputs if (pair := pair_before(graph, tensor, ops.CAST))]
    after = [n for n in destinations(graph, concat.output, ops.CAST) if n.op in ops.QUANTIZE]
    qdq = [*(pair.dq for pair in pairs), *after]
    if len({scale_key(graph, node) for node in qdq}) > 1 and pairs:
        message = f"An input of {concat.name} is copied, because the scales around it differ."
        fix = "Give the Concat's inputs and its output one scale."
        return Site("extra-copy", "concat-scales", message, fix, [concat], qdq, removed([kernel]))
    message = f"An input of {concat.name} is copied, not written in place."
    fix = "Only a convolution or pool with no other reader can write into a Concat's buffer."
    return Site(
        "extra-copy", "concat", message, fix, [concat], (), removed([kernel]), severity="note"
    )
