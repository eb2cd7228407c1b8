"""Computes NVIDIA's TRT_QuantizedAttention, which onnxruntime lacks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trtregions.graph import dtypes
from trtregions.graph.constants import Array
from trtregions.graph.node import Node
from trtregions.qdq.formats import BY_DTYPE, FP8
from trtregions.qdq.scales import ScaleGroup


def run_quantized_attention(node: Node, operands: Sequence[Any], rounds: bool) -> Array:
    """Return the result for query, key, value, mask and the scale of the probabilities.

    Without `rounds`, the probabilities stay in float.
    """
    query, key, value, mask, scale, *_ = *operands, None, None
    attrs, is_flat = node.attrs, query.ndim == 3
    if is_flat:
        query = _by_head(query, attrs["q_num_heads"])
        key, value = (_by_head(each, attrs["kv_num_heads"]) for each in (key, value))
    key, value = (each.repeat(query.shape[1] // each.shape[1], 1) for each in (key, value))
    scores = query @ key.swapaxes(2, 3) * attrs.get("scale", query.shape[-1] ** -0.5)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if attrs.get("is_causal"):
        scores = np.where(np.tri(*scores.shape[2:]) > 0, scores, -np.inf)
    if attrs.get("TRT_normalization_op", "softmax").lower() == "softmax":
        scores = np.exp(scores - scores.max(-1, keepdims=True))
        scores /= scores.sum(-1, keepdims=True)
    if rounds and scale is not None:
        dtype = dtypes.FROM_ONNX.get(attrs.get("normalization_quantize_to_type", 0), FP8.dtype)
        scores = ScaleGroup(BY_DTYPE[dtype], scale).round_trip(scores)
    result = np.asarray(scores @ value, np.float32)
    return result.swapaxes(1, 2).reshape(len(result), result.shape[2], -1) if is_flat else result


def _by_head(values: Array, heads: int) -> Array:
    return values.reshape(*values.shape[:2], heads, -1).swapaxes(1, 2)
