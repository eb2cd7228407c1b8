"""Finds the sizes of tensors that only a run can tell, from one run on made-up inputs."""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx

from trtregions.errors import InputError
from trtregions.graph import dtypes
from trtregions.graph.model import Graph
from trtregions.plan.lift import lift
from trtregions.simulate.simulator import Simulator

_FEW = 4


def observed_shapes(graph: Graph, tensors: Collection[str]) -> dict[str, tuple[int, ...]]:
    """Return the shapes of `tensors`, as far as the run gets. `graph` has its input sizes."""
    found = {}

    def watch(tensor: str, values: Any) -> None:
        if tensor in tensors and isinstance(values, np.ndarray):
            found[tensor] = values.shape

    shapes = {name: graph.types[name].static_shape or () for name in graph.inputs}
    longest = max((shape[-1] for shape in shapes.values() if shape), default=1)
    try:
        feed = {name: _made_up(graph, name, shape, longest) for name, shape in shapes.items()}
        Simulator.exact(lift(graph)).run(feed, watch)
    except (InputError, KeyError):  # an operator or a type that onnxruntime lacks
        pass
    return found


def _made_up(graph: Graph, name: str, shape: tuple[int, ...], longest: int) -> Any:
    """Make up an input. Ones suit tokens, masks and settings such as a speed."""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(dtypes.TO_ONNX[graph.dtype(name) or ""])
    if graph.dtype(name) in dtypes.FLOAT and np.prod(shape) > _FEW:
        return np.random.default_rng(0).random(shape).astype(dtype)
    return np.full(shape, longest if "len" in name.lower() else 1, dtype)
