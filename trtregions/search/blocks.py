"""Chooses the layers that take a 4-bit format, and says why the others stay in 8 bits."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from trtregions.errors import InputError
from trtregions.graph import ops
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.plan.float_model import Edge, Quantizer
from trtregions.plan.plan import Plan, Reason
from trtregions.qdq.formats import Format
from trtregions.qdq.precision import output_axis
from trtregions.qdq.scales import ScaleGroup
from trtregions.targets import facts
from trtregions.targets.target import Target
from trtregions.text.phrases import alternatives

_TEXTS = {
    "no-kernel": "TensorRT has 4-bit kernels only where an activation meets a weight matrix.",
    "block-size": "Their inputs do not split into two or more whole blocks.",
    "odd-width": "With an odd number of outputs, a kernel of its own would expand the weight.",
    "axes": "TensorRT quantizes a tensor as it runs only if that has 2 or 3 axes.",
    "output-head": "They are a language model's output head, which 4 bits harm most.",
}
_REASONS = {cause: Reason(cause, text) for cause, text in _TEXTS.items()}
_CARRIES_LOGITS = ops.ELEMENTWISE | ops.MOVES | ops.SOFTMAX


class Blocks(NamedTuple):
    """The 4-bit quantizers that may take the place of a plan's 8-bit ones."""

    quantizers: Mapping[Edge, Quantizer]
    reasons: Mapping[str, Reason]  # of the layers that get none

    def in_plan(self, plan: Plan) -> Plan:
        """Put them on the layers that an 8-bit plan has not returned to float."""
        own = {edge: each for edge, each in self.quantizers.items() if edge in plan.quantizers}
        layers = {edge.node for edge in own}
        corrections = {key: c for key, c in plan.bias_corrections.items() if key not in layers}
        return replace(
            plan.assign(own), bias_corrections=corrections, fallback_reasons=self.reasons
        )


def block_sizes(codes: Format, asked: int | None, target: Target) -> list[int]:
    """Return the sizes of block to try, in order. Refuse one that the target has no kernel for."""
    assert codes.block_size
    choice = facts.BLOCK_SIZES.get(codes.dtype)
    known = (choice and target.ask(choice)) or (codes.block_size,)
    if asked is None:
        return [size for size in (codes.block_size, codes.block_size // 2) if size in known]
    if asked not in known:
        name = "TensorRT-RTX" if target.compiler == "rtx" else "TensorRT"
        raise InputError(
            f"{name} takes {codes.label} in blocks of {alternatives(known)}, not {asked}. "
            "Give such a --block-size, or leave it out."
        )
    return [asked]


def place_blocks(plan: Plan, codes: Format, sizes: Sequence[int], logits: Sequence[str]) -> Blocks:
    """Offer 4 bits to each layer of an 8-bit plan. `logits` are the outputs that score tokens."""
    graph, heads, reasons = plan.graph, _layers_behind(plan.graph, logits), {}
    shared: dict[Hashable, list[Edge]] = defaultdict(list)
    groups: dict[Hashable, ScaleGroup] = {}
    for layer in graph.working_nodes(ops.CONV_MATMUL):
        if layer.key in plan.float_reasons:
            continue
        axis = 1 - output_axis(graph, layer)
        size = _fitting_size(graph, layer, axis, sizes)
        cause = "output-head" if layer.key in heads else _obstacle(graph, layer, codes)
        if cause or not size:
            reasons[layer.key] = _REASONS[cause or "block-size"]
            continue
        wanted = {1: ScaleGroup(codes, axis=axis, block_size=size)}
        if codes.covers_activations:
            wanted[0] = ScaleGroup(codes, axis=-1, block_size=size, is_dynamic=True)
        for position, group in wanted.items():
            edge = Edge.of(layer, position)
            key = (
                layer.input(position),
                group.axis,
                plan.float_type(edge),
                graph.scopes.get(edge.node),
            )
            groups[key] = group
            shared[key].append(edge)
    quantizers: dict[Edge, Quantizer] = {}
    for name, edges in shared.items():
        # Scales that are quantized themselves expand to FP32.
        float_type = "fp32" if codes.scale_dtype else plan.float_type(edges[0])
        quantizer = Quantizer(plan.model.tensor(edges[0]), groups[name], float_type)
        quantizers |= dict.fromkeys(edges, quantizer)
    return Blocks(quantizers, reasons)


def _obstacle(graph: Graph, layer: Node, codes: Format) -> str | None:
    weight, rank = layer.input(1), len(graph.shape(layer.input(0)) or ())
    is_matrix = graph.is_constant(weight) and len(graph.shape(weight) or ()) == 2
    if layer.op not in ops.MATMUL or layer.attrs.get("transA") or not is_matrix:
        return "no-kernel"
    outputs = (graph.shape(weight) or (0, 0))[output_axis(graph, layer)] or 0
    if not codes.covers_activations and outputs % 2:
        return "odd-width"
    return "axes" if codes.dynamic_op and not 2 <= rank <= facts.MOST_AXES_FOR_DYNAMIC_Q else None


def _fitting_size(graph: Graph, layer: Node, axis: int, sizes: Sequence[int]) -> int | None:
    """Return the first size that splits a layer's inputs. One block would need its own kernel."""
    shape = graph.shape(layer.input(1)) or ()
    count = (shape[axis] if len(shape) == 2 else None) or 0
    return next((size for size in sizes if count > size and not count % size), None)


def _layers_behind(graph: Graph, outputs: Sequence[str]) -> set[str]:
    """Return the keys of the last layers on the way to these outputs."""
    pending, seen = [graph.producers[t] for t in outputs if t in graph.producers], set()
    for node in pending:
        if node.key not in seen and node.id in graph.working:
            seen.add(node.key)
            pending += graph.parents(node) if node.op in _CARRIES_LOGITS | ops.CONTROL_FLOW else ()
    return {key for key in seen if graph.producers[key].op in ops.MATMUL}
