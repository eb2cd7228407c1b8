"""Puts pairs on the borders of the kernels that a choice of 8-bit layers will make."""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from trtregions.graph import ops
from trtregions.graph.attention import attention_blocks
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.walks import Port, origin, parameter, ports_reading
from trtregions.predict.groups import Group, Grouping
from trtregions.qdq.numerics import NUMPY_TYPES
from trtregions.rewrite.editor import Editor
from trtregions.rewrite.steps import float_type
from trtregions.rewrite.versions import Version
from trtregions.targets import facts
from trtregions.targets.target import Target

_Place = tuple[int, int]  # a node's id and the position of an input


class _Link(NamedTuple):
    inputs: list[Port]
    results: list[str]
    is_skip: bool  # of an 8-bit convolution, and not a kernel of its own


class Borders:
    def __init__(
        self,
        model: Version,
        target: Target,
        kind: str,
        protected: Collection[str],
        has_range: Callable[[str], bool],
    ) -> None:
        self._model, self._graph, self._target, self._kind = model, model.graph, target, kind
        self._protected, self._has_range = protected, has_range
        blocks = attention_blocks(model.graph)
        self._roles = {(n.id, i): role for b in blocks for role, (n, i) in enumerate(b.operands)}
        # Where a DQ does not cross a MaxPool, that needs a pair on each side like any pool.
        crosses = target.ask(facts.DQ_CROSSES_POOL)
        self._carriers = ops.CARRIES_Q - (set() if crosses else {"MaxPool"})

    def around(self, layers: Sequence[Node]) -> Version:
        operands = [self._ahead_of_pad(layer, i) for layer in layers for i in (0, 1)]
        first = self._written(operands)
        if not any(layer.op in ops.CONV for layer in layers):
            return first
        own = self._graph.by_name
        groups = [
            group._replace(nodes=[own[node.name] for node in group.nodes if node.name in own])
            for group in Grouping(first.graph, self._target).groups
            if group.is_classic or _is_global_pool(first.graph, group)
        ]
        links = self._links(groups, operands, {layer.id for layer in layers})
        return self._written(operands + links) if links else first

    def _ahead_of_pad(self, layer: Node, position: int) -> Port:
        """A pair between a Pad and its Conv would part them."""
        graph, tensor = self._graph, layer.input(position)
        pad = graph.producers.get(tensor)
        if pad and pad.op == "Pad" and layer.op == "Conv" and graph.sole_user(tensor):
            fill = parameter(graph, pad, 2) if pad.input(2) else np.zeros(())
            is_zero = pad.attrs.get("mode", "constant") == "constant" and bool(fill == 0)
            if is_zero and pad.name not in self._protected:
                return pad, 0
        return layer, position

    def _links(self, groups: list[Group], operands: list[Port], layers: set[int]) -> list[Port]:
        """The skips, pools and elementwise kernels that keep a chain of convolutions in 8 bits.

        All start in 8 bits, since they pay only together. Those that gain nothing then drop out.
        """
        graph, needed = self._graph, _places(operands)
        links, writers = [], set[int]()
        for group in filter(lambda group: group.nodes, groups):
            inputs, results = _edges(graph, group)
            inputs = [(node, i) for node, i in inputs if (node.id, i) not in needed]
            has_layer = any(node.id in layers for node in group.nodes)
            is_pool = group.kind == "pool" or _is_global_pool(graph, group)
            is_pool |= group.nodes[0].op == "MaxPool" and "MaxPool" not in self._carriers
            is_plain = (is_pool or group.kind == "pointwise") and self._kind == "int8"
            if has_layer or is_plain:
                writers.update(node.id for node in group.nodes)
            is_skip = has_layer and group.kind == "conv"
            if inputs and (is_skip or is_plain) and all(map(self._may_read, inputs)):
                links.append(_Link(inputs, results, is_skip))
        links.sort(key=lambda link: -graph.rank[link.inputs[-1][0].id])
        narrow = needed | _places(port for link in links for port in link.inputs)
        while True:
            kept = []
            for link in links:
                if self._pays(link, needed, narrow, writers):
                    kept.append(link)
                else:
                    narrow -= _places(link.inputs)
            if len(kept) == len(links):
                return [port for link in kept for port in link.inputs]
            links = kept

    def _pays(
        self, link: _Link, needed: set[_Place], narrow: set[_Place], writers: set[int]
    ) -> bool:
        writes_8_bits = all(self._demands(tensor, narrow) == {True} for tensor in link.results)
        tensors = [node.input(position) for node, position in link.inputs]
        have_pairs = [True in self._demands(tensor, needed) for tensor in tensors]
        makers = (origin(self._graph, tensor, self._carriers) for tensor in tensors)
        come_narrow = [
            bool(maker and maker.id in writers) and self._demands(tensor, narrow) == {True}
            for tensor, maker in zip(tensors, makers, strict=True)
        ]
        if link.is_skip:
            # Where a chain ends, a float skip would make every block before it write float too.
            return writes_8_bits or (all(have_pairs) and all(come_narrow))
        return writes_8_bits and all(map(operator.or_, have_pairs, come_narrow))

    def _may_read(self, port: Port) -> bool:
        node, tensor = port[0], port[0].input(port[1])
        is_float = self._graph.dtype(tensor) == self._graph.dtype(node.output) in NUMPY_TYPES
        return is_float and node.name not in self._protected and self._has_range(tensor)

    def _demands(self, tensor: str, narrow: set[_Place]) -> set[bool]:
        """For each reader behind the operators that a Q moves up through: whether it has one."""
        graph, found, pending, seen = self._graph, set[bool](), [tensor], set[int]()
        while pending:
            current = pending.pop()
            found |= {False} if current in graph.outputs else set()
            for node, position in ports_reading(graph, current):
                if (node.id, position) in narrow or node.op not in self._carriers:
                    found.add((node.id, position) in narrow)
                elif node.id not in seen:
                    seen.add(node.id)
                    pending += node.outputs
        return found

    def _written(self, ports: Sequence[Port]) -> Version:
        """One pair serves all the readers of a tensor.

        Calibration keeps equal scales on the same values equal. So all start out alike, except
        query, key and value, which may be slices of one tensor.
        """
        graph, editor = self._graph, Editor(*self._model)
        readers = defaultdict(list)
        for node, position in ports:
            readers[node.input(position)].append((node, position))
        for tensor, own in readers.items():
            role = self._roles.get((own[0][0].id, own[0][1]), -1)
            scale = np.array(2.0 ** -(role + 2), NUMPY_TYPES[float_type(graph, tensor)])
            dequantized = editor.pair(tensor, scale, self._kind)
            for port in own:
                editor.rewire(*port, dequantized)
        return self._model.edited(editor)


def _places(ports: Iterable[Port]) -> set[_Place]:
    return {(node.id, position) for node, position in ports}


def _is_global_pool(graph: Graph, group: Group) -> bool:
    """As PyTorch's newer exporter writes it."""
    first, *rest = group.nodes
    before, after = (graph.shape(tensor) or () for tensor in (first.input(0), first.output))
    is_pool = first.op == "ReduceMean" and len(before) > 3 and before[:2] == after[:2]
    return is_pool and set(after[2:]) <= {1} and all(node.op in ops.VIEW for node in rest)


def _edges(graph: Graph, group: Group) -> tuple[list[Port], list[str]]:
    """Where activations enter a kernel, and the tensors that leave it."""
    members = {node.id for node in group.nodes}
    made = [tensor for node in group.nodes for tensor in node.outputs]
    inputs = [
        (node, position)
        for node in group.nodes
        for position, tensor in enumerate(node.inputs)
        if graph.is_activation(tensor) and tensor not in made
    ]
    results = [
        tensor
        for tensor in made
        if tensor in graph.outputs or any(user.id not in members for user in graph.users(tensor))
    ]
    return inputs, results
