"""Finds and fixes operators that have Q/DQ and still compute in float."""

from collections.abc import Iterator

from trtregions.cost.savings import Saving, in_8_bits, removed
from trtregions.findings.lookups import converters, homes, skip_dequantizers
from trtregions.findings.sites import Site
from trtregions.graph import ops
from trtregions.graph.walks import origin
from trtregions.match.attribution import Attribution
from trtregions.plan.moves import Move
from trtregions.plan.steps import Steps
from trtregions.qdq.pairs import pair_before, quantizers_of
from trtregions.qdq.precision import misplaced_pair, output_axis

_EXPLANATIONS = {
    "activation-missing": (
        "its activation {tensor} has no Q/DQ, so only one operand is quantized",
        "Add a per-tensor Q/DQ pair on that activation, or remove the other operand's pair.",
    ),
    "weight-missing": (
        "its weight has no Q/DQ, so only one operand is quantized",
        "Quantize the weight along axis {axis}, or remove the activation's pair.",
    ),
    "weight-axis": (
        "its weight's scales run along the wrong axis",
        "Quantize the weight along its output channels, axis {axis}.",
    ),
    "per-channel-activation": (
        "its activation has one scale per channel, which 8-bit kernels do not take",
        "Give the activation one scale: the largest of them.",
    ),
    "wrong-side": (
        "its activation's pair is on the wrong side of {maker}",
        "Move the pair after {maker}, directly ahead of the operator.",
    ),
    "dq-outside": (
        "its activation's DQ stands outside the subgraph that it is in",
        "Move the DQ into the branch or the loop's body, directly ahead of the operator.",
    ),
    "mixed-types": (
        "its operands are quantized to different types",
        "Quantize both operands to one type.",
    ),
    "narrow-groups": (
        "no 8-bit kernel takes a grouped {op} whose groups have so few channels",
        "Remove both pairs and leave it in float.",
    ),
    "fp8-groups": (
        "a depthwise or grouped Conv has no fast FP8 kernel",
        "Quantize it to INT8, or remove both pairs and leave it in FP16.",
    ),
    "fp8-window": (
        "no FP8 kernel takes a window this large",
        "Quantize it to INT8, or remove both pairs and leave it in FP16.",
    ),
    "attention-operator": (
        "the Attention operator has no 8-bit kernel that pairs on its inputs select",
        "Remove the pairs on query, key and value. For 8-bit attention, give the float model to "
        "`trtregions quantize`, which writes it as MatMul and Softmax.",
    ),
    "no-kernel": (
        "the compiler chose no 8-bit kernel for this {op}, although both operands are quantized",
        "Remove both pairs and leave it in float.",
    ),
}
_OPERAND_FIXES = {
    "activation-missing": "add-pair",
    "weight-missing": "quantize-weight",
    "weight-axis": "requantize-weight",
    "per-channel-activation": "per-tensor-activation",
    "wrong-side": "add-pair",
    "dq-outside": "move-pair",
}


def wasted_qdq(attribution: Attribution) -> Iterator[Site]:
    """Find the operators that have Q/DQ and compute in float, each with its cause."""
    graph = attribution.graph
    for node in attribution.wasted_operators():
        expected = attribution.expected(node)
        pairs = [pair for pair in expected.pairs if pair]
        cause, position = expected.obstacle or "no-kernel", expected.position
        if (
            not expected.obstacle
            and attribution.target_of(node).compiler != attribution.target.compiler
        ):
            continue  # A gap of the compiler that stood in, for all that is known.
        tensor = node.input(position)
        # Where one pair is at fault, the other operand's is not named.
        culprit = pair_before(graph, tensor) or misplaced_pair(graph, tensor)
        blamed = [culprit] if culprit and any(expected.faults) else pairs
        maker = graph.producers.get(tensor)
        words = {
            "tensor": tensor,
            "axis": output_axis(graph, node, position),
            "maker": maker.name if maker else "",
            "op": node.op,
        }
        why, fix = (text.format(**words) for text in _EXPLANATIONS[cause])
        qdq = [member for pair in blamed for member in pair.nodes]
        every = [member for pair in (*pairs, *blamed) for member in pair.nodes]
        own = homes(attribution, [node])
        written = (member.output for kernel in own for member in attribution.members(kernel))
        requantizers = [q for tensor in written for q in quantizers_of(graph, tensor)]
        yield Site(
            "wasted-qdq",
            cause,
            f"{node.name} has Q/DQ but computes in {attribution.precision_of(node)}: {why}.",
            fix,
            [node],
            qdq,
            [
                *(in_8_bits(k) if any(expected.faults) else Saving(k) for k in own),
                *removed(converters(attribution, every + requantizers)),
                *removed(dq for k in own for dq in skip_dequantizers(attribution, k)),
            ],
            tensor=tensor if cause == "activation-missing" else "",
        )


def transposed_weights(attribution: Attribution) -> Iterator[Site]:
    """Find weights that are quantized ahead of a Transpose, as Keras exports them.

    Real evidence for classic TensorRT needs no such note.
    """
    graph = attribution.graph
    for conv in graph.working_nodes(ops.CONV):
        kernel, pair = attribution.kernel_of(conv), pair_before(graph, conv.input(1))
        step = origin(graph, conv.input(1), ops.VIEW | ops.CAST)
        if kernel and kernel.layer.is_predicted and pair and step and step.op == "Transpose":
            yield Site(
                "classic-risk",
                "transposed-weight",
                f"The weight of {conv.name} is quantized ahead of the Transpose {step.name}. "
                "TensorRT-RTX folds that; NVIDIA documents only a DQ that feeds the Conv directly.",
                "For classic TensorRT, put the weight's Q/DQ after the Transpose, on axis "
                f"{output_axis(graph, conv)}.",
                [conv, step],
                pair.nodes,
                severity="note",
                basis="graph",
            )


def fix_wasted(site: Site, attribution: Attribution, steps: Steps) -> Iterator[Move]:
    """Complete the operator's pairs, or else return it to float."""
    graph, node = attribution.graph, site.nodes[0]
    pairs = [pair for pair in attribution.expected(node).pairs if pair]
    codes = steps.format_like(pairs[0].dq)
    if codes and site.cause in _OPERAND_FIXES:
        completion = [step for i in (0, 1) for step in steps.complete_operand((node, i), codes)]
        if site.cause == "wrong-side":
            strays = (misplaced_pair(graph, tensor) for tensor in graph.activations(node))
            removals = [steps.remove(pair) for pair in strays if pair]
            yield Move("move-pair", site.message, [node], [*removals, *completion])
        yield Move(_OPERAND_FIXES[site.cause], site.message, [node], completion)
    ports = [(node, position) for position in range(3 if node.op == "Attention" else 2)]
    floats = [steps.lowered.source_key(node)]
    yield Move("return-to-float", site.message, [node], steps.unquantize(ports), floats=floats)
