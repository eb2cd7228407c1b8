"""Detects recorded layers that come from the same model with another Q/DQ placement."""

import re
from collections.abc import Sequence

from trtregions.engine.layer_info import without_profile_mark
from trtregions.graph import ops
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.walks import destinations, origin
from trtregions.match.attribution import Attribution
from trtregions.match.names import ResolvedNames
from trtregions.qdq.digest import placement_digest
from trtregions.qdq.pairs import pair_of, scale_key

_NEVER_8_BITS = ("weight-missing", "weight-axis", "per-channel-activation")
_NAMED_AS_QDQ = re.compile(r"(?i)quantizelinear|(?:^|[/_.])d?q(?:$|_\d+$)")


def other_placement(attribution: Attribution, layer_names: Sequence[ResolvedNames]) -> str | None:
    """Return a reason to believe that the layers are from another placement, or None."""
    if attribution.engine.placement:
        return _digest_differs(attribution)
    return (
        _names_other_pairs(attribution, layer_names)
        or _lacks_pairs(attribution)
        or _has_unexplained_8_bits(attribution)
        or _dequantizes_for_nobody(attribution)
        or _lacks_an_output(attribution)
    )


def _digest_differs(attribution: Attribution) -> str | None:
    saved = attribution.engine.placement
    own = placement_digest(attribution.graph)
    for part, sign in (("wiring", "other pairs or outputs"), ("scales", "other scales equal")):
        if saved.get(part) and own[part] and saved[part] != own[part]:
            return f"the model that it was saved from had {sign}"
    return None


def _names_other_pairs(
    attribution: Attribution, layer_names: Sequence[ResolvedNames]
) -> str | None:
    for layer, resolved in zip(attribution.engine.layers, layer_names, strict=True):
        for name in filter(_NAMED_AS_QDQ.search, resolved.unknown if layer.is_kernel else ()):
            return f"it names {name[:120]}, which is no node here"
    return None


def _lacks_pairs(attribution: Attribution) -> str | None:
    """Return a reason if the model has a pair of which the layers show no trace.

    RTX's metadata names every pair that does anything, or one that is its equal.
    """
    graph = attribution.graph
    named = {i for kernel in attribution.kernels for i in kernel.mentions}
    if not named:
        return None

    def identity(q: Node) -> object:
        maker = origin(graph, q.input(0), ops.CARRIES_CODES)
        return maker.id if maker else None, scale_key(graph, q)

    pairs = [pair_of(graph, dq) for dq in graph.working_nodes(ops.DEQUANTIZE)]
    if attribution.built_by.compiler == "rtx":
        seen = {identity(p.q) for p in pairs if p.q and {p.q.id, p.dq.id} & named}
        absent = [p.q for p in pairs if p.q and identity(p.q) not in seen]
        absent = [q for q in absent if attribution.fates[q.id] in ("unknown", "inferred")]
        for node in attribution.wasted_operators():
            weight = attribution.expected(node).pairs[1]
            if attribution.expected(node).is_quantized and weight and weight.dq.id not in named:
                absent.append(weight.dq)
    else:
        absent = [p.dq for p in pairs if {attribution.fates[n.id] for n in p.nodes} == {"unknown"}]
    return f"it has no trace of {absent[0].name}" if absent else None


def _has_unexplained_8_bits(attribution: Attribution) -> str | None:
    """Return a reason if a Conv or MatMul ran in 8 bits although its Q/DQ here rules that out.

    A model without any Q/DQ is exempt, since the builder may have chosen INT8 itself.
    """
    graph, is_rtx = attribution.graph, attribution.built_by.compiler == "rtx"
    for node in graph.working_nodes(ops.CONV_MATMUL) if graph.has_activation_qdq else ():
        if not attribution.is_low_precision(node):
            continue
        if not _comes_from_a_pair(graph, node.input(0)):
            return f"in it, {node.name} computes in 8 bits, and here it has no pair"
        if is_rtx and attribution.expected(node).obstacle in _NEVER_8_BITS:
            return f"in it, {node.name} computes in 8 bits, which its scales here rule out"
    return None


def _comes_from_a_pair(graph: Graph, tensor: str) -> bool:
    """Tell whether a tensor comes from a DQ. A constant factor after the DQ can join its scale."""
    through = ops.CARRIES_Q | ops.CARRIES_DQ
    maker = origin(graph, tensor, through)
    while maker and maker.op in ("Mul", "Div") and len(graph.activations(maker)) == 1:
        maker = origin(graph, graph.activations(maker)[0], through)
    return bool(maker and maker.op in ops.DEQUANTIZE)


def _dequantizes_for_nobody(attribution: Attribution) -> str | None:
    """Return a reason if an Add reads a DQ in the engine, but the float tensor in the model.

    That happens where a pair had one more reader, such as a skip.
    """
    graph = attribution.graph
    for kernel in attribution.kernels if attribution.built_by.compiler == "rtx" else ():
        own = {*kernel.nodes, *kernel.mentions}
        adds = [node for node in attribution.members(kernel) if node.op == "Add"]
        for dq in (graph.nodes[i] for i in own if graph.nodes[i].op in ops.DEQUANTIZE):
            q, users = pair_of(graph, dq).q, destinations(graph, dq.output, ops.COMMUTING)
            if q and q.id not in own and own.isdisjoint(user.id for user in users):
                for add in (add for add in adds if q.input(0) in add.inputs):
                    return f"in it, {add.name} reads {dq.name}, and here the float tensor"
    return None


def _lacks_an_output(attribution: Attribution) -> str | None:
    graph = attribution.graph
    layers = attribution.engine.layers
    written = {without_profile_mark(t.name) for layer in layers for t in layer.outputs}
    for tensor in graph.outputs if not written.isdisjoint(graph.outputs) else ():
        maker = graph.producers.get(tensor)
        is_tap = maker and graph.users(tensor) and attribution.is_scored(maker)
        if is_tap and tensor not in written:
            return f"it does not write the output {tensor}"
    return None
