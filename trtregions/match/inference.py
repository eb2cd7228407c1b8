"""Decides the fate of the nodes that no kernel names. What stays in doubt stays unknown."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from trtregions.engine.layer_info import without_profile_mark
from trtregions.engine.layers import Layer, LayerTensor
from trtregions.graph import dtypes, ops
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.subgraphs import BODY_INPUTS
from trtregions.graph.walks import destinations, origin, parameter
from trtregions.match.names import ResolvedNames
from trtregions.qdq.pairs import scale_key

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1}
_EDGE = -1  # a graph input or output, where a kernel is expected
_Kernels = frozenset[int]


class Inference:
    """The fate and home kernel of each node, filled in from tensor names and dataflow."""

    def __init__(self, graph: Graph, kernels: Sequence[Layer]) -> None:
        self._graph, self._kernels = graph, kernels
        self.fates = ["unknown"] * len(graph.nodes)
        self.homes: list[int | None] = [None] * len(graph.nodes)

    def settle(self, node_id: int, fate: str, home: int | None = None) -> None:
        """Record a node's fate, and its kernel if it has one."""
        self.fates[node_id], self.homes[node_id] = fate, home

    def run(self, kernel_names: Sequence[ResolvedNames]) -> None:
        """Settle the nodes that are still unknown, as far as the evidence allows."""
        graph = self._graph
        for node in self._open():
            if node.id not in graph.working or node.id not in graph.live:
                self.settle(node.id, "folded")
        for layer, resolved in zip(self._kernels, kernel_names, strict=True):
            if layer.is_opaque:
                self._mark_opaque(layer, resolved)
        for position, resolved in enumerate(kernel_names):
            self._claim_concat_copy(position, resolved)
        for node in self._open():
            if _does_nothing(graph, node):
                self.settle(node.id, "free")
        self._follow_tensor_names()
        self._follow_duplicates()
        self._follow_dataflow()

    def _open(self) -> list[Node]:
        """Return the nodes whose fate is still unknown."""
        return [node for node in self._graph.order if self.fates[node.id] == "unknown"]

    def _producers(self, tensors: Iterable[LayerTensor]) -> list[Node]:
        names = (without_profile_mark(tensor.name) for tensor in tensors)
        return [self._graph.producers[name] for name in names if name in self._graph.producers]

    def _mark_opaque(self, layer: Layer, resolved: ResolvedNames) -> None:
        """Mark the nodes inside a layer that does not list its kernels.

        A ForeignNode names its two ends at most; its members are what connects to them.
        """
        graph = self._graph
        boundary = {tensor.name for tensor in (*layer.inputs, *layer.outputs)}
        pending = [graph.nodes[i] for i in resolved.nodes] + self._producers(layer.outputs)
        pending += [user for tensor in resolved.tensors for user in graph.consumers(tensor)]
        seen = set()
        while pending:
            node = pending.pop()
            if node.id in seen or self.fates[node.id] not in ("unknown", "folded"):
                continue
            seen.add(node.id)
            pending += [c for t in node.outputs if t not in boundary for c in graph.consumers(t)]
            if node.id in graph.working and node.id in graph.live:
                self.settle(node.id, "opaque")
                inside = (t for t in graph.activations(node) if t not in boundary)
                pending += [graph.producers[t] for t in inside if t in graph.producers]

    def _claim_concat_copy(self, position: int, resolved: ResolvedNames) -> None:
        if self._kernels[position].name.endswith(" copy"):
            users = [user for tensor in resolved.tensors for user in self._graph.users(tensor)]
            concats = [user for user in users if user.op == "Concat"]
            if len(concats) == 1 and self.fates[concats[0].id] == "unknown":
                self.settle(concats[0].id, "inferred", position)

    def _follow_tensor_names(self) -> None:
        """Give each classic layer the unnamed nodes that lead from its own nodes to its output.

        A classic layer keeps ONNX tensor names, so its output shows where it ends.
        """
        for position, layer in enumerate(self._kernels):
            if layer.is_reformat or layer.is_opaque or layer.is_myelin:
                continue
            for node in self._producers(layer.outputs):
                path: list[Node] = []
                while self.fates[node.id] == "unknown" and node.op not in ops.LAYOUT:
                    path.append(node)
                    parents = [p for p in self._graph.parents(node) if p.id in self._graph.working]
                    own = [p for p in parents if self.homes[p.id] == position]
                    if len(own or parents) != 1:
                        break
                    node = (own or parents)[0]
                if self.homes[node.id] == position:
                    for member in path:
                        self.settle(member.id, "inferred", position)

    def _follow_duplicates(self) -> None:
        """Give an unnamed node the kernel of an identical node.

        The compiler computes identical nodes once, and names one of them.
        """
        graph = self._graph
        same_as: dict[str, str] = {}
        families: dict[Hashable, list[Node]] = defaultdict(list)

        def canonical(tensor: str) -> Hashable:
            value = graph.constants.value(tensor, limit=16)
            return same_as.get(tensor, tensor) if value is None else (value.tobytes(), value.shape)

        if all(node.op in ops.NEEDS_NO_KERNEL for node in self._open()):
            return
        for node in graph.order:
            if node.id in graph.working and node.op not in ops.CONTROL_FLOW:
                key = (node.op, *node.attrs.items(), *map(canonical, node.inputs))
                family = families[key]
                family.append(node)
                same_as.update(zip(node.outputs, family[0].outputs, strict=False))
        for family in families.values():
            homes = {self.homes[node.id] for node in family} - {None}
            for node in family if len(homes) == 1 else ():
                home = next(iter(homes))
                # One reader's DQ can be a Reformat while another reader takes in its own.
                is_apart = node.op in ops.DEQUANTIZE and self._kernels[home or 0].is_reformat
                if self.fates[node.id] == "unknown" and not (
                    node.op in ops.NEEDS_NO_KERNEL or is_apart
                ):
                    self.settle(node.id, "inferred", home)

    def _follow_dataflow(self) -> None:
        """Settle each remaining node by the kernels just before and after it."""
        graph, nodes = self._graph, self._open()
        before = self._nearest(graph.order, self._working_parents)
        after = self._nearest(reversed(graph.order), self._working_children)
        for node in nodes:
            sources, sinks = before[node.id], after[node.id]
            home = _only(sources) if sources == sinks else self._absorber(node, sources, sinks)
            if home is None and node.op in ops.POINTWISE:
                home = self._kernel_naming_op(node, _only(sources), _only(sinks))
            if home is not None:
                self.settle(node.id, "inferred", home)
            elif (
                node.op in ops.NEEDS_NO_KERNEL or node.key in graph.bodies or _cancels(graph, node)
            ):
                self.settle(node.id, "free")

    def _working_parents(self, node: Node) -> list[Node | None]:
        return [self._graph.producers.get(tensor) for tensor in self._graph.activations(node)]

    def _working_children(self, node: Node) -> list[Node | None]:
        graph = self._graph
        users = [c for c in graph.children(node) if c.id in graph.working and c.id in graph.live]
        return [*users, *(None for tensor in node.outputs if tensor in graph.outputs)]

    def _nearest(
        self, order: Iterable[Node], neighbours: Callable[[Node], list[Node | None]]
    ) -> dict[int, _Kernels]:
        """Return the kernels next to each node that has no home. Three mean "several"."""
        nearest: dict[int, _Kernels] = {}
        for node in order:
            if self.homes[node.id] is None and node.id in self._graph.working:
                found: set[int] = set()
                for other in neighbours(node):
                    if other is None or self.fates[other.id] == "opaque":
                        found.add(_EDGE)
                    elif (home := self.homes[other.id]) is not None:
                        found.add(home)
                    else:
                        found |= nearest.get(other.id, frozenset())
                nearest[node.id] = frozenset(sorted(found)[:3])
        return nearest

    def _absorber(self, node: Node, sources: _Kernels, sinks: _Kernels) -> int | None:
        """Return the one neighbouring kernel that can have fused this node, if there is one."""
        graph = self._graph
        source, sink = _only(sources), _only(sinks)
        if node.op in ops.QUANTIZE and source is not None:
            writes_narrow = _has_narrow(self._kernels[source].outputs)
            return source if writes_narrow and not _cancels(graph, node) else None
        if node.op in ops.DEQUANTIZE and sink is not None:
            reads_narrow = _has_narrow(self._kernels[sink].inputs)
            return sink if reads_narrow and not _cancels(graph, node) else None
        if node.op == "Pad" and sink is not None:
            users = destinations(graph, node.output, ops.QDQ | ops.CAST)
            return sink if all(user.op in ops.CONV | ops.POOL for user in users) else None
        if node.op in ops.CAST:
            return self._converter(node, source, sink)
        if node.op not in ops.FOLDS_UNNAMED or len(graph.activations(node)) != 1:
            return None
        if node.op in ("Mul", "Div") and all(graph.size(t) == 1 for t in _constants(graph, node)):
            # A scalar factor goes into the scale of a Q, a DQ or a MatMul.
            users = destinations(graph, node.output, ops.COMMUTING)
            if users and all(user.op in ops.QUANTIZE | ops.MATMUL for user in users):
                return sink
            maker = origin(graph, graph.activations(node)[0], ops.COMMUTING)
            if maker and maker.op in ops.DEQUANTIZE:
                return source
        # TensorRT 8 folds a bias, BatchNormalization or activation in without a trace.
        tensor = graph.activations(node)[0]
        maker = origin(graph, tensor, ops.FOLDS_UNNAMED)
        if maker and maker.op in ops.CONV_MATMUL and graph.sole_user(tensor):
            is_classic = source is not None and not self._kernels[source].is_myelin
            return source if is_classic and source == self.homes[maker.id] else None
        return None

    def _kernel_naming_op(self, node: Node, source: int | None, sink: int | None) -> int | None:
        """Return the one neighbouring generated kernel whose name lists this node's operator.

        The name spells what the kernel computes, also where its metadata does not.
        """
        if sink is not None and self._kernels[sink].multiplies:
            sink = None  # What it spells comes after its product.
        named = {k for k in (source, sink) if k is not None and self._kernels[k].spells(node.op)}
        return _only(frozenset(named))

    def _converter(self, cast: Node, source: int | None, sink: int | None) -> int | None:
        """Return the neighbouring kernel whose tensor types show that it does this Cast."""
        wanted, had = self._graph.dtype(cast.output), self._graph.dtype(cast.input(0))
        if source is not None and {t.dtype for t in self._kernels[source].outputs} == {wanted}:
            return source
        if sink is not None and had in {t.dtype for t in self._kernels[sink].inputs}:
            return sink
        return None


def _only(kernels: _Kernels) -> int | None:
    return next(iter(kernels)) if len(kernels) == 1 and _EDGE not in kernels else None


def _has_narrow(tensors: Iterable[LayerTensor]) -> bool:
    return any(tensor.dtype in dtypes.LOW_PRECISION for tensor in tensors)


def _constants(graph: Graph, node: Node) -> list[str]:
    return [tensor for tensor in node.inputs if tensor and not graph.is_activation(tensor)]


def _does_nothing(graph: Graph, node: Node) -> bool:
    if node.op in ("Identity", "Dropout", BODY_INPUTS):
        return True
    if node.op in ops.CAST:
        return graph.dtype(node.output) == graph.dtype(node.input(0)) is not None
    if node.op in ops.WINDOW_POOL:
        return {*node.attrs.get("kernel_shape", (0,)), *node.attrs.get("strides", ())} == {1}
    if node.op == "Pad":
        return graph.size(node.output) == graph.size(node.input(0)) is not None
    if node.op in _NEUTRAL:
        for position in (0, 1) if node.op in ("Add", "Mul") else (1,):
            if graph.size(node.input(position)) in range(1 << 20):
                value = parameter(graph, node, position)
                if value is not None and bool((value == _NEUTRAL[node.op]).all()):
                    return True
    return False


def _cancels(graph: Graph, node: Node) -> bool:
    """Tell whether a Q or DQ is undone: a DQ and a following Q of the same scale cancel."""
    through = ops.KEEPS_VALUES | ops.CAST | ops.RESIZE
    if node.op in ops.DEQUANTIZE:
        partners = destinations(graph, node.output, through)
        opposite = ops.QUANTIZE
    elif node.op in ops.QUANTIZE:
        partners = [maker] if (maker := origin(graph, node.input(0), through)) else []
        opposite = ops.DEQUANTIZE
    else:
        return False
    key = scale_key(graph, node)
    return bool(partners) and all(
        other.op == "Concat" or (other.op in opposite and scale_key(graph, other) == key)
        for other in partners
    )
