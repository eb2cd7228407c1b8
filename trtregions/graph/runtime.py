"""Runs one node with onnxruntime, which can then neither fuse nor move anything."""

import functools
import re
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from trtregions.errors import InputError
from trtregions.files.inputs import PathLike
from trtregions.graph import cuda, dtypes, ops
from trtregions.graph.constants import Array
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.numpy_operators import numpy_function
from trtregions.graph.single_node import Operand, cast_model, node_as_model, operator_model

_libraries: ContextVar[tuple[str, ...]] = ContextVar("libraries", default=())
_uses_cuda = ContextVar("uses_cuda", default=False)
_FP32_AND_FP16, _FEW_VALUES = {np.dtype(np.float32), np.dtype(np.float16)}, 1 << 12
_LACKS_OPERATOR = re.compile(
    "not a registered function|No Op registered|not find an implementation"
)


@contextmanager
def with_libraries(paths: Sequence[PathLike]) -> Iterator[None]:
    """Let operators come from these custom-operator libraries too, until the block ends."""
    libraries = tuple(str(Path(path).resolve()) for path in paths)
    for given, library in zip(paths, libraries, strict=True):
        try:
            _options((library,))
        except Exception as error:  # onnxruntime's errors have no common base class.
            raise InputError(
                f"onnxruntime cannot load {given}: {_cause(error)} --ort-library takes a library "
                "of custom operators for onnxruntime, and --plugin one for TensorRT."
            ) from None
    token = _libraries.set(libraries)
    try:
        yield
    finally:
        _libraries.reset(token)


@contextmanager
def on_cuda(is_wanted: bool) -> Iterator[None]:
    """Let the operators that multiply run on the GPU, until the block ends.

    The others would spend more on copying their tensors there than they save.
    """
    token = _uses_cuda.set(is_wanted)
    try:
        yield
    finally:
        _uses_cuda.reset(token)


def is_on_cuda() -> bool:
    """Tell whether operators may run on the GPU here."""
    return _uses_cuda.get()


def converted(values: Array, dtype: np.dtype[Any]) -> Array:
    """Return `values` in another type. NumPy takes twenty times as long between FP32 and FP16."""
    if values.size < _FEW_VALUES or {values.dtype, dtype} != _FP32_AND_FP16:
        return values.astype(dtype, copy=False)
    session = _session(cast_model(values.dtype, dtype), ())
    return np.asarray(session.run(None, {"x": values})[0])


def run_operator(op: str, operands: Sequence[Array], **attributes: Any) -> Array:
    """Run a standard operator in FP32. NumPy lacks some, and starts threads for others."""
    session = _session(operator_model(op, len(operands), **attributes), ())
    feeds = {f"x{i}": np.ascontiguousarray(a, np.float32) for i, a in enumerate(operands)}
    return np.asarray(session.run(None, feeds)[0])


def is_plugin(graph: Graph, node: Node) -> bool:
    """Tell whether a node's operator is a plugin's, which onnxruntime lacks."""
    is_standard = onnx.defs.has(node.op, graph.domain(node).removeprefix("ai.onnx"))
    if is_standard or node.op.startswith("TRT_"):  # Those quantize, so skipping one would flatter.
        return False
    kinds = (dtypes.TO_ONNX.get(graph.dtype(tensor) or "", 1) for tensor in node.reads)
    operands = [
        Operand(_held_as(kind), len(graph.shape(tensor) or ())) if tensor else None
        for tensor, kind in zip(node.reads, kinds, strict=True)
    ]
    try:
        _session(node_as_model(graph, node, operands, None)[0], _libraries.get())
    except Exception as error:
        return bool(_LACKS_OPERATOR.search(str(error)))
    return False


def _held_as(kind: int) -> np.dtype[Any]:
    is_half = kind in (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
    return np.dtype(np.float32 if is_half else onnx.helper.tensor_dtype_to_np_dtype(kind))


class Operator:
    """One node as a function of arrays. With `rounds_to`, its result is rounded to that type."""

    def __init__(self, graph: Graph, node: Node, rounds_to: str | None) -> None:
        self._graph, self._node, self._rounds_to = graph, node, rounds_to
        self._libraries = _libraries.get()  # It will run on other threads.
        self._is_on_cuda = _uses_cuda.get() and node.op in ops.CONV_MATMUL
        self._uploads: dict[int, tuple[Any, Any]] = {}  # each weight, and its copy on the GPU
        self._sessions: dict[Hashable, tuple[Any, list[str]]] = {}
        self._in_numpy = None if rounds_to else numpy_function(graph, node)

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        """Return the outputs. `values` has the inputs, with None if omitted, then the captures."""
        if self._in_numpy and getattr(values[0], "dtype", None) == np.float32:
            with suppress(ValueError, IndexError):  # onnxruntime says what does not fit.
                return [np.asarray(self._in_numpy(*values))]
        operands = tuple(map(_operand, values))
        given = map(self._resident, range(len(values)), values) if self._is_on_cuda else values
        feeds = [value for value in given if value is not None]
        if operands not in self._sessions:
            self._sessions[operands] = self._prepare(operands)
        session, names = self._sessions[operands]
        try:
            results: list[Any] = session.run(None, dict(zip(names, feeds, strict=True)))
        except MemoryError:
            raise
        except Exception as error:  # onnxruntime's errors have no common base class.
            shapes = ", ".join(
                str(value.shape) for value in values if isinstance(value, np.ndarray)
            )
            raise InputError(
                f"{self._subject()} fails on operands of the shapes {shapes}: {_cause(error)} "
                "The model does not take inputs of these sizes or values."
            ) from None
        return results

    def _resident(self, position: int, value: Any) -> Any:
        """Return a weight as it lies on the GPU, so that it is copied only once."""
        if value is None or not self._graph.is_constant(self._node.input(position)):
            return value
        if self._uploads.get(position, (None,))[0] is not value:
            self._uploads[position] = value, cuda.uploaded(value)
        return self._uploads[position][1]

    def _prepare(self, operands: Sequence[Operand | None]) -> tuple[Any, list[str]]:
        model, names = node_as_model(self._graph, self._node, operands, self._rounds_to)
        try:
            return _session(model, self._libraries, self._is_on_cuda), names
        except Exception as error:
            raise InputError(
                f"onnxruntime cannot run the operator of {self._subject()}: {_cause(error)} "
                "It measures the accuracy, so export the model with standard operators, or "
                "cut it ahead of this one."
            ) from None

    def _subject(self) -> str:
        return f"{self._node.name} ({self._node.op}) in {self._graph.label}"


def _operand(value: Any) -> Operand | None:
    if value is None:
        return None
    if isinstance(value, list):
        return Operand(value[0].dtype if value else np.dtype(np.float32), None)
    return Operand(value.dtype, value.ndim)


@functools.lru_cache(1024)
def _session(model: bytes, libraries: tuple[str, ...], is_on_cuda: bool = False) -> Any:
    import onnxruntime

    providers = cuda.PROVIDERS if is_on_cuda else ["CPUExecutionProvider"]
    return onnxruntime.InferenceSession(model, _options(libraries), providers)


@functools.cache
def _options(libraries: tuple[str, ...]) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1  # Samples run side by side instead.
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    for library in libraries:
        options.register_custom_ops_library(library)
    return options


def _cause(error: Exception) -> str:
    """Return onnxruntime's message without its status codes and source paths."""
    text = re.split(r"Status Message: | : [A-Z_]+ : ", " ".join(str(error).split()))[-1]
    return re.sub(r"^\S+\.(?:cc|h):\d+ .*?\) (?:const )?", "", text).rstrip(". ") + "."
