"""Attention blocks that did not become one kernel."""

from __future__ import annotations

from collections.abc import Iterator

from trtregions.graph import ops
from trtregions.graph.attention import Attention, attention_blocks
from trtregions.graph.quantization import pair_before
from trtregions.match.kernels import Attribution
from trtregions.qdq.checks.lookups import homes
from trtregions.qdq.findings import Site
from trtregions.regions.fusion import conditions

_TO_FLOAT = "Remove the block's Q/DQ pairs, so that it can fuse in FP16."
_EXPLANATIONS = {
    "scores": (
        "a Q/DQ pair sits between the first product and the Softmax",
        "Remove that pair. Only query, key, value, probabilities and the result take one.",
    ),
    "mixed": (
        "only one of its two products has both operands quantized",
        "Quantize query, key, value, the Softmax output and the result, or none of the first four.",
    ),
    "output": (
        "its result is not quantized, and the INT8 kernel writes INT8 only",
        "Add a Q/DQ pair after the second product.",
    ),
    "int8-head": ("the INT8 kernel takes head sizes 16, 32 and 64, not {head}", _TO_FLOAT),
    "int8-length": (
        f"the INT8 kernel takes sequences of up to {conditions.INT8_MAX_LENGTH}",
        _TO_FLOAT,
    ),
    "head": (
        "the fused kernel takes head sizes from 16 to 256, not {head}",
        "Only another head size changes this.",
    ),
    "fp32": (
        "it runs in FP32, for which there is no fused kernel",
        "Convert the model's float tensors to FP16 or BF16, or quantize the whole block.",
    ),
    "shared": (
        "something outside the block also reads its scores or probabilities",
        "Export the model without attention weights among its outputs.",
    ),
    "unknown": (
        "neither its types nor its sizes explain why",
        "`trtregions export --region ID` makes a small model of it to try variants on.",
    ),
}


def is_fused(attribution: Attribution, block: Attention) -> bool | None:
    """None where the evidence does not show it."""
    first, second = attribution.homes[block.scores.id], attribution.homes[block.context.id]
    return None if first is None or second is None else first == second


def unfused_attention(attribution: Attribution) -> Iterator[Site]:
    graph = attribution.graph
    for block in attention_blocks(graph):
        if is_fused(attribution, block) is not False:
            continue
        cause = _cause(attribution, block)
        qdq = [node for node in block.before if node.op in ops.QDQ]
        if cause != "scores":
            pairs = (pair_before(graph, product.input(i)) for product, i in block.operands)
            qdq = [node for pair in pairs if pair for node in pair.nodes]
        why, fix = _EXPLANATIONS[cause]
        kernels = homes(attribution, block.nodes)
        yield Site(
            "attention-not-fused",
            cause,
            f"The attention around {block.softmax.name} runs as {len(kernels)} kernels: "
            f"{why.format(head=block.head_size(graph))}.",
            fix,
            [block.scores, block.softmax, block.context],
            qdq,
            kernels,
        )


def _cause(attribution: Attribution, block: Attention) -> str:
    graph = attribution.graph
    obstacle = conditions.attention_obstacle(graph, block)
    # A weakly typed build chooses its own precision, so the engine overrules the file.
    ran_in = attribution.precision_of(block.scores)
    if obstacle and obstacle != "fp32":
        return obstacle
    if ran_in == "fp32":
        return "fp32"
    inside = {node.id for node in block.nodes}
    for node in block.nodes[:-1]:
        outside = [u for u in graph.users(node.output) if u.id not in inside and u.op != "IsNaN"]
        if outside or node.output in graph.outputs:
            return "shared"
    return "unknown"
