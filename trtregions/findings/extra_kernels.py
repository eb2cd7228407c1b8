"""Kernels that exist only because of a Q/DQ pair, a layout change or a copy."""

import math
from collections.abc import Iterator

from trtregions.cost.savings import removed
from trtregions.engine.kernels import Kernel
from trtregions.findings.lookups import (
    converters,
    leaves_out,
    must_stay_float,
    narrow,
    only_converts,
    requantizes_apart,
)
from trtregions.findings.sites import Site
from trtregions.graph import dtypes, ops
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.walks import destinations, origin
from trtregions.match.attribution import Attribution
from trtregions.qdq.pairs import Pair, pair_before, pair_of, scale_key, stored_type
from trtregions.qdq.precision import feeds_conv_matmul


def broken_fusions(attribution: Attribution) -> Iterator[Site]:
    graph = attribution.graph
    for pair, maker, user in _pairs_before_epilogues(graph):
        before, after = attribution.kernel_of(maker), attribution.kernel_of(user)
        if not before or not after or after.layer.multiplies:
            continue
        anchor = next((n for n in attribution.members(before) if n.op in ops.CONV_MATMUL), None)
        if anchor is None or before.layer.is_attention:
            continue
        if (graph.size(user.output) or 0) > (graph.size(maker.output) or math.inf):
            continue  # A gate, whose few values scale a larger tensor.
        if before.layer.is_predicted and leaves_out(graph, anchor, user):
            continue
        is_activated = any(n.op in ops.ACTIVATION for n in attribution.members(before))
        if before.layer.is_predicted and is_activated and user.op == "Add":
            continue  # No source shows an 8-bit Conv taking a residual after its activation.
        if requantizes_apart(attribution, anchor) and pair_before(graph, anchor.input(0)):
            # This compiler ends the kernel here anyway, so the pair is not to blame.
            if user.op in ("Relu", "BatchNormalization") and anchor.op == "Conv":
                yield Site(
                    "classic-risk",
                    "pair-before-activation",
                    f"A Q/DQ pair separates {maker.name} from {user.name}. This build cannot show "
                    "a cost; classic TensorRT fuses the two only without a pair between them.",
                    "For classic TensorRT, keep one pair, after the activation.",
                    [maker, user],
                    pair.nodes,
                    severity="note",
                )
        elif not any(_is_requantized(attribution, tensor) for tensor in user.inputs):
            yield Site(
                "broken-fusion",
                "pair-before-epilogue",
                f"The pair {pair.nodes[0].name} keeps {user.name} out of the kernel of "
                f"{anchor.name}.",
                "Remove the pair. Quantize after the activation, where an 8-bit operator follows.",
                [maker, user],
                pair.nodes,
                removed([after, *converters(attribution, pair.nodes)]),
            )


def _is_requantized(attribution: Attribution, tensor: str) -> bool:
    """On RTX, a reader of an 8-bit operator's result is in a kernel of its own regardless."""
    maker = attribution.graph.producers.get(tensor)
    return bool(
        maker
        and requantizes_apart(attribution, maker)
        and maker.op in ops.CONV_MATMUL
        and attribution.is_low_precision(maker)
    )


def _pairs_before_epilogues(graph: Graph) -> Iterator[tuple[Pair, Node, Node]]:
    for dq in graph.working_nodes(ops.DEQUANTIZE):
        pair = pair_of(graph, dq)
        maker = origin(graph, pair.source, ops.CAST) if pair.q else None
        if not pair.q or not maker or not graph.sole_user(maker.output):
            continue
        users = destinations(graph, pair.q.output, ops.CAST | ops.DEQUANTIZE)
        if users and all(user.op in ops.EPILOGUE for user in users):
            yield pair, maker, min(users, key=lambda user: graph.rank[user.id])


def standalone_qdq(attribution: Attribution) -> Iterator[Site]:
    graph = attribution.graph
    for kernel in attribution.kernels:
        qdq = [node for node in attribution.members(kernel) if node.op in ops.QDQ]
        if not qdq or not only_converts(attribution, kernel):
            continue
        node = qdq[0]
        maker = origin(graph, node.input(0), (ops.COMMUTING | ops.QDQ) - {"Pad"})
        if (
            maker
            and maker.op == "Mul"
            and attribution.fates[maker.id] != "kernel"
            and node.id in graph.working
        ):
            # Smoothing factors, which the compiler has merged with the scale.
            maker = origin(graph, graph.activations(maker)[0], (ops.COMMUTING | ops.QDQ) - {"Pad"})
        exposed = next((t for n in qdq for t in n.outputs if t in graph.outputs), None)
        if node.id not in graph.working and exposed:
            cause, fix = "weight-output", f"Remove {exposed} from the model's outputs."
            message = (
                f"The weight {exposed} is also a model output, so {node.name} is not folded into "
                "its operator: it runs every time, in a kernel of its own."
            )
        elif node.id not in graph.working:
            cause, fix = "weight", "Store the weight in float, unless memory is the aim."
            message = f"{node.name} expands a weight to float on every run, in a kernel of its own."
        elif maker is None or any(n.output in graph.outputs for n in attribution.members(kernel)):
            continue  # Something has to convert at the model's edge.
        elif narrow(kernel.layer.inputs) and narrow(kernel.layer.outputs) and len(qdq) > 1:
            cause, fix = "requantize", "Keep one of the two pairs, or give them one scale."
            message = (
                f"{node.name} and {qdq[-1].name} only change a scale, in a kernel of their own."
            )
        elif node.op in ops.DEQUANTIZE:
            users = destinations(graph, node.output, ops.COMMUTING)
            # A DQ that several read is a kernel only for those that cannot take it in.
            users = [user for user in users if not _takes_8_bits(attribution, user)] or users
            cause, fix = "dequantize", "Put a pair after the reader too, or let it read float."
            reader = users[0].name if users else "its reader"
            maker = users[0] if users else maker
            message = f"{node.name} runs as a kernel of its own, because {reader} needs float."
        elif requantizes_apart(attribution, maker) and _ends_an_8_bit_kernel(attribution, maker):
            continue  # This compiler always requantizes in a second kernel.
        elif must_stay_float(attribution, maker, stored_type(graph, node)):
            continue  # Quantizing the producer would only waste its pairs.
        else:
            dqs = [n for n in graph.users(node.output) if n.op in ops.DEQUANTIZE]
            needed = any(feeds_conv_matmul(graph, dq) for dq in dqs)
            cause = "quantize" if needed else "stray"
            message = f"{node.name} runs as a kernel of its own, after {maker.name}."
            fix = (
                "Let the producer write 8 bits: quantize it, and give all its readers this pair."
                if needed
                else "Remove the pair: no Conv or MatMul reads it."
            )
            if needed and maker.op == "Pad":
                fix = "Move the pair ahead of the Pad, which the Conv then takes in."
        yield Site(
            "standalone-qdq", cause, message, fix, [maker] if maker else [], qdq, removed([kernel])
        )


def _takes_8_bits(attribution: Attribution, node: Node) -> bool:
    return node.op in ops.CONV_MATMUL and attribution.is_low_precision(node)


def _ends_an_8_bit_kernel(attribution: Attribution, node: Node) -> bool:
    kernel = attribution.kernel_of(node)
    return bool(kernel and kernel.layer.multiplies and kernel.precision in dtypes.LOW_PRECISION)


def copies(attribution: Attribution) -> Iterator[Site]:
    graph = attribution.graph
    for kernel in attribution.kernels:
        layer, members = kernel.layer, attribution.members(kernel)
        concat = next((n for n in members if n.op == "Concat"), None)
        at_edge = any(t.name in graph.inputs for t in layer.inputs) or any(
            t.name in graph.outputs for t in layer.outputs
        )
        if layer.is_reformat and concat:
            yield _concat_copy(attribution, kernel, concat)
        elif layer.is_predicted:
            continue  # Which layouts the builder picks depends on its timing of tactics.
        elif not at_edge and all(n.op in ops.VIEW | ops.CAST for n in members) and layer.only_moves:
            readers = (k for t in layer.outputs for k in attribution.readers.get(t.name, ()))
            reader = next((k for k in readers if k.nodes), None)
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
