"""The steps that edits are made of. Each is plain data, and knows what it reads and changes."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from trtregions.graph import dtypes, ops
from trtregions.graph.constants import Array
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.walks import Port, destinations, parameter, ports_reading
from trtregions.qdq.numerics import NUMPY_TYPES, constant_value, largest_along, quantize, scale_for
from trtregions.qdq.pairs import Pair, dequantizers_of, stored_type
from trtregions.rewrite.editor import Editor

Ranges = Callable[[str], float | None]


def float_type(graph: Graph, tensor: str) -> str:
    dtype = graph.dtype(tensor)
    return dtype if dtype in ("fp16", "bf16") else "fp32"


@dataclass(frozen=True)
class AddPair:
    """`scale` comes from a pair on the same values; without one, from calibration."""

    tensor: str
    ports: Sequence[Port]
    kind: str
    scale: float | None

    def nodes(self, graph: Graph) -> list[Node]:
        return [node for node, _ in self.ports]

    def apply(self, graph: Graph, editor: Editor, ranges: Ranges) -> None:
        dtype = float_type(graph, self.tensor)
        if self.scale is None:
            scale = scale_for(ranges(self.tensor) or 0.0, self.kind, dtype)
        else:
            scale = np.array(self.scale, NUMPY_TYPES[dtype])
        # An earlier step may have taken a pair out just ahead of this one.
        quantized = editor.pair(editor.input_of(*self.ports[0]), scale, self.kind)
        for port in self.ports:
            editor.rewire(*port, quantized)


@dataclass(frozen=True)
class ReusePair:
    dq: Node
    ports: Sequence[Port]

    def nodes(self, graph: Graph) -> list[Node]:
        return [self.dq, *(node for node, _ in self.ports)]

    def apply(self, graph: Graph, editor: Editor, ranges: Ranges) -> None:
        for port in self.ports:
            editor.rewire(*port, self.dq.output)


@dataclass(frozen=True)
class RemovePair:
    """For `ports` only, or for every reader."""

    pair: Pair
    ports: Sequence[Port] = ()
    original: Array | None = field(default=None, compare=False)  # of a weight stored quantized

    def nodes(self, graph: Graph) -> list[Node]:
        return [*self.pair.nodes, *(node for node, _ in self.ports)]

    def is_possible(self, graph: Graph) -> bool:
        q, dq = self.pair
        if q:
            return q.output == dq.input(0)
        return constant_value(graph, dq.output) is not None

    def apply(self, graph: Graph, editor: Editor, ranges: Ranges) -> None:
        q, dq = self.pair
        wanted = float_type(graph, dq.output)
        if q:
            source = editor.input_of(q, 0)
            if float_type(graph, q.input(0)) != wanted:
                source = editor.node("Cast", dq.name, [source], to=dtypes.TO_ONNX[wanted])
        else:
            found = constant_value(graph, dq.output) if self.original is None else self.original
            values = np.asarray(found).astype(NUMPY_TYPES[wanted])
            source = editor.constant(f"{dq.input(0)}_float", values)
        for port in self.ports:
            editor.rewire(*port, source)
        if not self.ports:
            editor.bypass(dq.output, source)


@dataclass(frozen=True)
class SetScale:
    """One per-tensor scale for a Q and all its DQs."""

    q: Node
    scale: float

    def nodes(self, graph: Graph) -> list[Node]:
        return [self.q, *dequantizers_of(graph, self.q)]

    def apply(self, graph: Graph, editor: Editor, ranges: Ranges) -> None:
        for node in self.nodes(graph):
            scale = np.array(self.scale, NUMPY_TYPES[float_type(graph, node.input(1))])
            editor.rewire(node, 1, editor.constant(f"{node.name}_scale", scale))
            zero = parameter(graph, node, 2)
            if zero is not None and zero.ndim:
                zero = np.zeros((), zero.dtype)
                editor.rewire(node, 2, editor.constant(f"{node.name}_zero", zero))
            editor.set_attribute(node, "axis", None)


@dataclass(frozen=True)
class QuantizeWeight:
    """Scales come from the weight's own values. `old` is a pair that this one replaces."""

    port: Port
    old: Pair | None
    axis: int | None
    kind: str

    def nodes(self, graph: Graph) -> list[Node]:
        return [self.port[0], *(self.old.nodes if self.old else ())]

    def is_possible(self, graph: Graph) -> bool:
        return constant_value(graph, self.source()) is not None

    def source(self) -> str:
        if self.old:
            return self.old.source if self.old.q else self.old.dq.output
        return self.port[0].input(self.port[1])

    def apply(self, graph: Graph, editor: Editor, ranges: Ranges) -> None:
        source = self.source()
        values = np.asarray(constant_value(graph, source))
        dtype = float_type(graph, self.port[0].input(self.port[1]))
        scale = scale_for(largest_along(values, self.axis), self.kind, dtype)
        stored = bool(self.old and not self.old.q) or float_type(graph, source) != dtype
        if stored and editor.custom_domain(self.kind) is not None:
            source = editor.constant(f"{source}_float", values.astype(NUMPY_TYPES[dtype]))
        elif stored:
            source = editor.constant(
                f"{source}_quantized", quantize(values, scale, self.axis, self.kind)
            )
        editor.rewire(*self.port, editor.pair(source, scale, self.kind, self.axis, stored))


Step = AddPair | ReusePair | RemovePair | SetScale | QuantizeWeight


@dataclass(frozen=True)
class Edit:
    kind: str
    reason: str
    about: Sequence[Node]  # the operators that it is meant to help
    steps: Sequence[Step]
    long_shot: bool = False  # tried last, and given up where its pattern keeps losing
    in_team: bool = False  # its gain may need its neighbours' edits, as along a chain of skips
    optional: bool = False  # where it is not allowed, the place's next edit may stand in
    retry: int = 0  # above 0, it is tried only if the edit before it cost accuracy

    @property
    def key(self) -> Hashable:
        """The same in every round, so that an edit is tried once."""
        return self.kind, tuple(node.output for node in self.about), len(self.steps), self.retry

    @property
    def adds_pairs(self) -> bool:
        return any(isinstance(step, AddPair | ReusePair | QuantizeWeight) for step in self.steps)

    def nodes(self, graph: Graph) -> list[Node]:
        changed = (node for step in self.steps for node in step.nodes(graph))
        return list({node.id: node for node in (*self.about, *changed)}.values())

    def claims(self, graph: Graph) -> list[Node]:
        """`nodes`, less the shared pairs that it only steps around, such as an attention mask's."""
        shared = {
            node.id
            for step in self.steps
            if isinstance(step, RemovePair)
            and 0 < len(step.ports) < len(ports_reading(graph, step.pair.dq.output))
            for node in step.pair.nodes
        }
        return [node for node in self.nodes(graph) if node.id not in shared]

    def affects(self, graph: Graph) -> list[Node]:
        """`nodes`, and the readers of every pair that it removes or rescales."""
        changed = [
            node
            for step in self.steps
            if isinstance(step, SetScale) or (isinstance(step, RemovePair) and not step.ports)
            for node in step.nodes(graph)
        ]
        readers = (
            user for node in changed for user in destinations(graph, node.output, ops.COMMUTING)
        )
        return [*self.nodes(graph), *readers]

    def is_possible(self, graph: Graph) -> bool:
        checked = (s for s in self.steps if isinstance(s, RemovePair | QuantizeWeight))
        return bool(self.steps) and all(step.is_possible(graph) for step in checked)

    def needs_range_of(self) -> list[str]:
        return [s.tensor for s in self.steps if isinstance(s, AddPair) and s.scale is None]


def largest_scale(graph: Graph, node: Node) -> float | None:
    scale: Array | None = parameter(graph, node, 1)
    blocked = node.op not in ops.STANDARD_QDQ or node.attrs.get("block_size")
    return None if scale is None or blocked else float(scale.astype(np.float32).max())


def narrow_kind(graph: Graph, node: Node) -> str | None:
    """The type that a new pair takes from this Q or DQ, if the tuner can write it."""
    kind = stored_type(graph, node) if node.op in ops.QDQ else None
    return {"int8": "int8", "uint8": "int8", "fp8": "fp8"}.get(kind or "")
