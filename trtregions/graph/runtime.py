"""Runs one node with onnxruntime, which can then neither fuse nor move anything."""

import functools
import re
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from trtregions.errors import InputError
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.single_node import Operand, node_as_model


class Operator:
    """One node as a function of arrays. With `rounds_to`, its result is rounded to that type."""

    def __init__(self, graph: Graph, node: Node, rounds_to: str | None) -> None:
        self._graph, self._node, self._rounds_to = graph, node, rounds_to
        self._sessions: dict[Hashable, tuple[Any, list[str]]] = {}

    def __call__(self, values: Sequence[Any]) -> list[Any]:
        """Return the outputs. `values` has the inputs, with None if omitted, then the captures."""
        operands = tuple(map(_operand, values))
        values = [value for value in values if value is not None]
        if operands not in self._sessions:
            self._sessions[operands] = self._prepare(operands)
        session, names = self._sessions[operands]
        try:
            results: list[Any] = session.run(None, dict(zip(names, values, strict=True)))
        except MemoryError:
            raise
        except Exception as error:  # onnxruntime's errors have no common base class.
            shapes = ", ".join(
                str(np.shape(value)) for value in values if not isinstance(value, list)
            )
            raise InputError(
                f"{self._subject()} fails on operands of the shapes {shapes}: {_cause(error)} "
                "The model does not take inputs of these sizes or values."
            ) from None
        return results

    def _prepare(self, operands: Sequence[Operand | None]) -> tuple[Any, list[str]]:
        model, names = node_as_model(self._graph, self._node, operands, self._rounds_to)
        try:
            return _session(model), names
        except Exception as error:
            raise InputError(
                f"onnxruntime cannot run the operator of {self._subject()}: {_cause(error)} "
                "Accuracy is measured on the CPU, so export the model with standard operators, or "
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
def _session(model: bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1  # Samples run side by side instead.
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _cause(error: Exception) -> str:
    """Return onnxruntime's message without its status codes and source paths."""
    text = re.split(r"Status Message: | : [A-Z_]+ : ", " ".join(str(error).split()))[-1]
    return re.sub(r"^\S+\.(?:cc|h):\d+ .*?\) (?:const )?", "", text).rstrip(". ") + "."
