"""Everything about a model's quantization that TensorRT's parser rejects, all at once."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from trtregions.graph import ops
from trtregions.graph.model import Graph, Node
from trtregions.graph.quantization import parameter, stored_type
from trtregions.qdq.findings import Site

_SUPPORTED = frozenset({"int8", "uint8", "fp8", "int4", "fp4"})
_FIRST_TARGET = {"fp8": 89, "fp4": 100}
_DYNAMIC = ops.names(
    "DynamicQuantizeLinear ConvInteger MatMulInteger DynamicQuantizeMatMul MatMulIntegerToFloat "
    "DynamicQuantizeLSTM"
)
_FUSED = ops.names("QGemm QAttention QEmbedLayerNormalization MatMulNBits GatherBlockQuantized")
_TUNE = "`trtregions tune` repairs this file."


def blocker_sites(graph: Graph, sm: int | None) -> Iterator[Site]:
    """`sm` is the target's compute capability; without it, any target will do."""
    for node in graph.order:
        if node.op in ops.QDQ:
            yield from _qdq_sites(graph, node, sm)
        elif node.op in _DYNAMIC:
            yield _error(
                "dynamic-quantization",
                node,
                f"{node.name} ({node.op}) quantizes at run time, which TensorRT cannot parse.",
                "Quantize statically: onnxruntime's quantize_static with "
                "quant_format=QuantFormat.QDQ, not quantize_dynamic.",
            )
        elif node.op.startswith("QLinear") or node.op in _FUSED:
            yield _error(
                "qoperator-format",
                node,
                f"{node.name} is a {node.op}. TensorRT reads quantization from Q/DQ nodes only.",
                "Quantize with quant_format=QuantFormat.QDQ.",
            )


def has_zero_point(graph: Graph, node: Node) -> bool:
    zero = parameter(graph, node, 2)
    return zero is not None and bool(zero.astype(np.float32).any())


def is_quantized_scalar(graph: Graph, node: Node) -> bool:
    stored = graph.constants.tensors.get(node.input(0)) if node.op == "DequantizeLinear" else None
    return stored is not None and not stored.dims and stored_type(graph, node) in ("int8", "uint8")


def _qdq_sites(graph: Graph, node: Node, sm: int | None) -> Iterator[Site]:
    kind = stored_type(graph, node)
    if has_zero_point(graph, node):
        yield _error(
            "nonzero-zero-point",
            node,
            f"{node.name} has a zero point other than 0. TensorRT quantizes symmetrically only.",
            "In onnxruntime, set extra_options={'ActivationSymmetric': True, 'WeightSymmetric': "
            f"True}} and use QuantType.QInt8. Or {_TUNE}",
        )
    scale = parameter(graph, node, 1)
    if scale is not None and not np.all(np.isfinite(s := scale.astype(np.float32)) & (s > 0)):
        yield _error(
            "non-positive-scale",
            node,
            f"{node.name} has a scale that is zero, negative or not finite.",
            "Calibrate on data that reaches this tensor. In onnxruntime, "
            "extra_options={'MinimumRealRange': 1e-4} keeps the scale of a dead channel above 0.",
        )
    if any(node.input(i) in graph.constants and parameter(graph, node, i) is None for i in (1, 2)):
        yield Site(
            "unchecked-scale",
            "",
            f"The scale or zero point of {node.name} is in a missing data file: not checked.",
            "Put the data file beside the model.",
            [node],
            severity="note",
        )
    if is_quantized_scalar(graph, node):
        yield _error(
            "quantized-scalar",
            node,
            f"{node.name} dequantizes a constant of rank 0, which TensorRT fails to build.",
            "In onnxruntime, set extra_options={'AddQDQPairToWeight': True}, or limit "
            f"op_types_to_quantize to Conv, MatMul and Gemm. Or {_TUNE}",
        )
    if kind == "int32":
        yield _error(
            "int32-bias",
            node,
            f"{node.name} dequantizes INT32. TensorRT wants a bias in float.",
            f"In onnxruntime, set extra_options={{'QuantizeBias': False}}. Or {_TUNE}",
        )
    elif kind and kind not in _SUPPORTED:
        yield _error(
            "unsupported-type",
            node,
            f"{node.name} uses {kind}. TensorRT has INT8, FP8 (E4M3), INT4 and FP4.",
            "Set activation_type and weight_type to QuantType.QInt8; for 4-bit weights, QInt4.",
            kind,
        )
    elif kind and sm and sm < _FIRST_TARGET.get(kind, 0):
        yield _error(
            "unsupported-type",
            node,
            f"{node.name} uses {kind}, which needs sm{_FIRST_TARGET[kind]} or later, not sm{sm}.",
            "Build for a newer GPU with --sm, or quantize to INT8 "
            "(Model-Optimizer: --quantize_mode int8).",
            kind,
        )


def _error(code: str, node: Node, message: str, fix: str, cause: str = "") -> Site:
    qdq = [node] if node.op in ops.QDQ else []
    return Site(code, cause, message, fix, [node], qdq, severity="error")
