"""Carries a gradient back through one node, from its results to one of its operands.

Most operators need no rule of their own. An elementwise one is differentiated numerically, and one
that moves values is run on their indices. Any other passes on only the gradient's size.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from trtregions.graph import ops
from trtregions.graph.constants import Array
from trtregions.graph.node import Node
from trtregions.graph.runtime import run_operator
from trtregions.simulate import windows

_NUDGE = 2.0**-8  # of a value; about what 8 bits round away, and far above FP32's own error
_EXACT_IN_FP32 = 2**24


class Call(NamedTuple):
    """One run of a node, with the gradient of each result. That is None for an unused one."""

    node: Node
    opset: int
    compute: Callable[[Sequence[Any]], Sequence[Any]]
    operands: Sequence[Any]
    results: Sequence[Any]
    gradients: Sequence[Any]

    @property
    def g(self) -> Array:
        """The gradient of the first result."""
        return self.gradient(0)

    def gradient(self, index: int) -> Array:
        found = self.gradients[index]
        return np.zeros(self.results[index].shape, np.float32) if found is None else found

    def rerun(self, position: int, values: Array) -> Sequence[Any]:
        """Return the results for other values of one operand."""
        return self.compute([*self.operands[:position], values, *self.operands[position + 1 :]])


Rule = Callable[[Call, int], Array | None]


def pull_back(call: Call, position: int, rng: np.random.Generator) -> Array | None:
    """Return the gradient of the operand at `position`, or None if it has none."""
    op, x = call.node.op, call.operands[position]
    if position in ops.SHAPE_INPUTS.get(op, ()) or op in ops.READS_ONLY_SHAPE:
        return None
    # Labels have a gradient only on their way from a decision to an output.
    if x.dtype.kind != "f" and (position or op not in ops.KEEPS_VALUES | ops.CAST):
        return None
    rule = _RULES.get(op)
    found = rule(call, position) if rule else None
    found = _by_size(call, position, rng) if found is None else found
    return np.asarray(found, np.float32)


def _summed_to(values: Array, shape: tuple[int, ...]) -> Array:
    """Undo a broadcast."""
    padded = (1,) * (values.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1 != values.shape[axis])
    return np.asarray(values.sum(axes) if axes else values).reshape(shape)


def _finite(values: Array) -> Array:
    return np.asarray(np.nan_to_num(values, posinf=0, neginf=0))


def _rms(values: Array) -> float:
    return math.sqrt(np.square(_finite(values), dtype=np.float64).sum() / max(values.size, 1))


def _by_size(call: Call, position: int, rng: np.random.Generator) -> Array:
    """Return a random gradient that gives noise in the operand its true effect, on average."""
    x = call.operands[position]
    signs, step = rng.integers(0, 2, x.shape, np.int8) * np.float32(2) - 1, _NUDGE * _rms(x)
    moved = call.rerun(position, np.asarray(x + step * signs, x.dtype))
    effect = sum(
        _rms(g * np.subtract(new, old, dtype=np.float32)) ** 2 * g.size
        for g, old, new in zip(call.gradients, call.results, moved, strict=False)
        if g is not None and old.shape == new.shape
    )
    return np.asarray(signs * (math.sqrt(effect / x.size) / step if step else 0.0))


def _elementwise(slope: Callable[[Call, int], Any]) -> Rule:
    return lambda call, i: _summed_to(call.g * slope(call, i), call.operands[i].shape)


def _numerical_slope(call: Call, position: int) -> Array | None:
    x = call.operands[position]
    moved = np.asarray(x + _NUDGE * (np.abs(x) + _NUDGE), x.dtype)
    return _finite((call.rerun(position, moved)[0] - call.results[0]) / (moved - x))


def _by_indices(call: Call, position: int) -> Array | None:
    """Return the gradient of a node that only picks and places values."""
    x = call.operands[position]
    if x.size >= _EXACT_IN_FP32 and x.dtype == np.float32:
        wide = [a.astype(float) if getattr(a, "dtype", 0) == x.dtype else a for a in call.operands]
        return _by_indices(call._replace(operands=wide), position)
    dtype = x.dtype if x.dtype.kind == "f" else np.int64
    numbered = call.rerun(position, np.arange(1, x.size + 1).astype(dtype).reshape(x.shape))
    total = np.zeros(x.size + 1)
    # What a run on zeros gives has come from elsewhere, such as a Pad's value.
    for index, other in enumerate(call.rerun(position, np.zeros(x.shape, dtype))):
        places = np.where(other == 0, numbered[index], 0).astype(np.int64).clip(0, x.size)
        total += np.bincount(places.ravel(), call.gradient(index).ravel(), x.size + 1)
    return total[1:].reshape(x.shape)


def _transpose(call: Call, _: int) -> Array:
    order = call.node.attrs.get("perm")
    return call.g.transpose(np.argsort(order) if order else None)


def _concat(call: Call, position: int) -> Array:
    axis = call.node.attrs["axis"]
    ends = np.cumsum([operand.shape[axis] for operand in call.operands])
    return np.split(call.g, ends, axis)[position]


def _split(call: Call, _: int) -> Array:
    parts = [call.gradient(index) for index in range(len(call.results))]
    return np.concatenate(parts, call.node.attrs.get("axis", 0))


def _matmul(call: Call, position: int) -> Array | None:
    a, b = call.operands
    if min(a.ndim, b.ndim) < 2:
        return None
    if position == 0 and b.ndim == 2:  # Gemm reads a weight transposed, without a copy.
        return run_operator("Gemm", [call.g.reshape(-1, b.shape[1]), b], transB=1).reshape(a.shape)
    factors = [a.swapaxes(-1, -2), call.g] if position else [call.g, b.swapaxes(-1, -2)]
    return _summed_to(run_operator("MatMul", factors), call.operands[position].shape)


def _gemm(call: Call, position: int) -> Array | None:
    attrs = call.node.attrs
    if position:
        return None
    flipped = 1 - attrs.get("transB", 0)
    found = run_operator("Gemm", [call.g, call.operands[1]], transB=flipped) * attrs.get("alpha", 1)
    return np.asarray(found.T if attrs.get("transA") else found)


def _softmax(call: Call, _: int) -> Array:
    g, y = call.g, call.results[0]
    axis = call.node.attrs.get("axis", -1 if call.opset >= 13 else 1) % g.ndim
    axes = (axis,) if call.opset >= 13 else tuple(range(axis, g.ndim))
    if call.node.op == "LogSoftmax":
        return np.asarray(g - np.exp(y) * g.sum(axes, keepdims=True))
    return np.asarray(y * (g - (g * y).sum(axes, keepdims=True)))


def _norm(call: Call, position: int) -> Array | None:
    (x, gain, *_), op, attrs = call.operands, call.node.op, call.node.attrs
    if position:
        return None
    if op in ops.AFFINE_NORM:
        rows, g = math.prod(x.shape[: attrs.get("axis", -1)]), call.g * gain
    else:
        gains = np.repeat(gain, x.shape[1] // gain.size).reshape(-1, *[1] * (x.ndim - 2))
        rows, g = len(x) * attrs.get("num_groups", x.shape[1]), call.g * gains
    g, values = g.reshape(rows, -1), x.reshape(rows, -1)
    if op not in ("RMSNormalization", "SimplifiedLayerNormalization"):
        g, values = (each - each.mean(1, keepdims=True) for each in (g, values))
    variance = np.square(values).mean(1, keepdims=True) + attrs.get("epsilon", 1e-5)
    along = (g * values).mean(1, keepdims=True) / variance
    return np.asarray((g - values * along) / np.sqrt(variance)).reshape(x.shape)


def _reduction(slope: Callable[[Array, Array], Any]) -> Rule:
    """Return the rule of a reduction whose slope follows from its operand and its result."""

    def rule(call: Call, _: int) -> Array:
        x, y = call.operands[0], call.results[0]
        shape = y.shape
        if y.ndim != x.ndim:
            given = [axes for axes in call.operands[1:] if axes is not None and axes.size]
            axes = given[0] if given else call.node.attrs.get("axes", range(x.ndim))
            shape = np.expand_dims(y, tuple(map(int, axes))).shape
        return np.broadcast_to(call.g.reshape(shape) * slope(x, y.reshape(shape)), x.shape)

    return rule


def _resize(call: Call, _: int) -> Array:
    """Read from a ramp along each axis where the results come from. Cubic counts as linear."""
    x, g = call.operands[0], call.g
    for axis in (axis for axis in range(x.ndim) if x.shape[axis] != g.shape[axis]):
        places = np.arange(x.shape[axis], dtype=x.dtype)
        ramp = np.broadcast_to(places.reshape(-1, *[1] * (x.ndim - 1 - axis)), x.shape)
        line: Any = (*[0] * axis, slice(None), *[0] * (x.ndim - 1 - axis))
        sources = call.rerun(0, ramp.copy())[0][line]
        shares = np.maximum(1 - np.abs(sources[:, None] - places), 0).astype(np.float32)
        g = np.moveaxis(run_operator("MatMul", [np.moveaxis(g, axis, -1), shares]), -1, axis)
    return g


def _top_k(call: Call, _: int) -> Array | None:
    if call.gradients[0] is None or len(call.results) < 2:
        return None
    found = np.zeros(call.operands[0].shape, np.float32)
    np.put_along_axis(found, call.results[1], call.g, call.node.attrs.get("axis", -1))
    return found


def _arg_max(call: Call, _: int) -> Array | None:
    """Let a label stand for the lead of its class over the next, in units of the usual lead."""
    x, axis = call.operands[0], call.node.attrs.get("axis", 0)
    if x.shape[axis] < 2:
        return None
    order = np.argsort(-x, axis)
    first, second = order.take([0], axis), order.take([1], axis)
    lead = _rms(np.take_along_axis(x, first, axis) - np.take_along_axis(x, second, axis))
    found, g = np.zeros(x.shape, np.float32), call.g.reshape(first.shape) / (lead or 1)
    np.put_along_axis(found, first, g, axis)
    np.put_along_axis(found, second, -g, axis)
    return found


def _threshold_slope(call: Call, _: int) -> float:
    """Let a comparison stand for the distance from its threshold, in units of the usual one."""
    return 1 / (_rms(call.operands[0] - call.operands[1]) or 1)


def _windowed(rule: Callable[[Node, Sequence[Any], Array, Array], Array]) -> Rule:
    return lambda call, i: None if i else rule(call.node, call.operands, call.results[0], call.g)


def _for(names: str | frozenset[str], rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split() if isinstance(names, str) else names, rule)


_RULES: dict[str, Rule] = {
    **_for(ops.POINTWISE - ops.PREDICATE, _elementwise(_numerical_slope)),
    **_for(ops.LAYOUT | ops.GATHER | {"Pad", "Trilu", "Compress"}, _by_indices),
    **_for(ops.VIEW | ops.CAST, lambda c, i: None if i else c.g.reshape(c.operands[0].shape)),
    **_for("Add Sum", lambda call, i: _summed_to(call.g, call.operands[i].shape)),
    **_for("Greater GreaterOrEqual Less LessOrEqual", _elementwise(_threshold_slope)),
    "Sub": _elementwise(lambda call, i: -1 if i else 1),
    "Mul": _elementwise(lambda call, i: call.operands[1 - i]),
    "Relu": _elementwise(lambda call, _: call.results[0] > 0),
    "Sigmoid": _elementwise(lambda call, _: call.results[0] * (1 - call.results[0])),
    "Transpose": _transpose,
    "Concat": _concat,
    "Split": _split,
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Conv": _windowed(windows.conv_gradient),
    "ConvTranspose": _windowed(windows.conv_transpose_gradient),
    **_for("MaxPool AveragePool", _windowed(windows.pool_gradient)),
    **_for(ops.SOFTMAX, _softmax),
    **_for(ops.AFFINE_NORM | {"GroupNormalization", "InstanceNormalization"}, _norm),
    "ReduceSum": _reduction(lambda x, y: 1),
    **_for("ReduceMean GlobalAveragePool", _reduction(lambda x, y: y.size / x.size)),
    **_for("ReduceMax ReduceMin GlobalMaxPool", _reduction(np.equal)),
    "ReduceL2": _reduction(lambda x, y: _finite(x / y)),
    **_for(ops.RESIZE, _resize),
    "TopK": _top_k,
    "ArgMax": _arg_max,
}
