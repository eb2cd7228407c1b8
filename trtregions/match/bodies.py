"""Finds the kernels of the nodes inside an If, a Loop or a Scan, and how often each runs.

The compiler names only the owner in such kernels, but emits them in the order of the body.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from trtregions.engine.kernels import Kernel, kernel_precision
from trtregions.engine.layers import Layer
from trtregions.graph import dtypes, ops
from trtregions.graph.attention import attention_blocks
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.subgraphs import bodies_around
from trtregions.graph.trips import runs_of, runs_of_body
from trtregions.qdq.precision import operand_fault

Mentions = tuple[int, ...]


def with_inner_nodes(
    graph: Graph, layers: Sequence[Layer], mentions: Sequence[Mentions]
) -> list[Mentions]:
    """Return each kernel's mentions, with the nodes that hide behind their owner's name."""
    found, named = list(mentions), {node for own in mentions for node in own}
    by_owner: dict[int, list[Node]] = defaultdict(list)
    for node in sorted(graph.nodes, key=lambda node: _place(graph, node)):
        is_hidden = node.key in graph.scopes and node.id not in named
        if is_hidden and node.id in graph.working and node.id in graph.live:
            by_owner[_outermost(graph, node).id].append(node)
    for owner, nodes in by_owner.items():
        own = [index for index, ids in enumerate(mentions) if _has_owner(graph, ids, owner)]
        homes = _homes_of_layers(graph, nodes, [i for i in own if layers[i].multiplies], layers)
        for inner, home in (homes | _homes_by_spelling(graph, nodes, own, layers, homes)).items():
            found[home] = (*found[home], inner)
    return found


def _homes_of_layers(
    graph: Graph, nodes: Sequence[Node], free: list[int], layers: Sequence[Layer]
) -> dict[int, int]:
    """Give each Conv and MatMul one of the `free` kernels. Fused attention takes two."""
    firsts = {block.context.id: block.scores.id for block in attention_blocks(graph)}
    homes: dict[int, int] = {}
    for node in (node for node in nodes if node.op in ops.HAS_8_BIT_KERNELS):
        shared = homes.get(firsts.get(node.id, -1))
        if shared is not None and layers[shared].is_attention:
            homes[node.id] = shared
        elif free:
            homes[node.id] = _likeliest(graph, node, free, layers)
            free.remove(homes[node.id])
    return homes


def _homes_by_spelling(
    graph: Graph,
    nodes: Sequence[Node],
    kernels: Sequence[int],
    layers: Sequence[Layer],
    known: Mapping[int, int],
) -> dict[int, int]:
    """Give other nodes the next kernel whose name spells them, ahead of the next layer's."""
    homes: dict[int, int] = {}
    start, body = -1, None
    for position, node in enumerate(nodes):
        if node.id in known:
            start, body = known[node.id], graph.scopes[node.key]
        elif node.op in ops.POINTWISE:
            end = next((known[n.id] for n in nodes[position:] if n.id in known), len(layers))
            first = start + (graph.scopes[node.key] != body)  # No kernel spans two bodies.
            spelled = (i for i in kernels if first <= i <= end and layers[i].spells(node.op))
            if (home := next(spelled, None)) is not None:
                homes[node.id], start, body = home, home, graph.scopes[node.key]
    return homes


def with_runs(graph: Graph, kernels: Sequence[Kernel]) -> list[Kernel]:
    """Return the kernels, each with how often it runs in one inference."""
    counted, latest, copies = [], dict[int, float](), _unrolled_copies(graph, kernels)
    for kernel in kernels:
        nodes = [graph.nodes[i] for i in (*kernel.nodes, *kernel.mentions)]
        inner = [node for node in nodes if node.key in graph.scopes and node.id in graph.working]
        owner = next((node for node in nodes if node.key in graph.bodies), None)
        runs = 1.0
        if inner:
            runs = latest[_outermost(graph, inner[0]).id] = runs_of(graph, inner[0])
        elif owner and (owner.id in latest or not kernel.layer.only_moves):
            # It goes with the kernel before it. The first copies only set the body up.
            runs = latest.setdefault(owner.id, runs_of(graph, owner) * runs_of_body(graph, owner))
        if runs > 1:
            runs = max(runs / copies.get(_outermost(graph, owner or inner[0]).id, 1), 1)
        counted.append(kernel._replace(runs=runs))
    return counted


def _unrolled_copies(graph: Graph, kernels: Sequence[Kernel]) -> dict[int, int]:
    """Return how many times the compiler has written out each outermost owner's layers."""
    every, first = Counter[int](), Counter[int]()
    for kernel in (kernel for kernel in kernels if kernel.layer.multiplies):
        nodes = [graph.nodes[i] for i in kernel.mentions]
        every.update({_outermost(graph, n).id for n in nodes if n.key in graph.bodies})
        first.update({_outermost(graph, n).id for n in nodes if n.op in ops.HAS_8_BIT_KERNELS})
    return {owner: max(total // first[owner], 1) for owner, total in every.items() if first[owner]}


def _has_owner(graph: Graph, mentions: Mentions, owner: int) -> bool:
    """Tell whether a kernel names this outermost owner, or one that is nested in it."""
    nodes = (graph.nodes[i] for i in mentions)
    return any(n.key in graph.bodies and _outermost(graph, n).id == owner for n in nodes)


def _outermost(graph: Graph, node: Node) -> Node:
    around = bodies_around(graph, node)
    return graph.producers[around[-1].owner] if around else node


def _place(graph: Graph, node: Node) -> list[int]:
    """Return a key that sorts nodes as they are emitted: a then-branch ahead of its else."""
    path = [graph.rank[node.id]]
    for body in bodies_around(graph, node):
        path[:0] = graph.rank[graph.producers[body.owner].id], body.attribute == "else_branch"
    return path


def _likeliest(graph: Graph, node: Node, free: Sequence[int], layers: Sequence[Layer]) -> int:
    """Return the first kernel of the node's size. Among siblings, its pairs tell which is its."""
    is_quantized = not any(operand_fault(graph, node, position) for position in (0, 1))
    has_siblings = sum(n.op == node.op for n in graph.users(node.input(0))) > 1

    def misfit(index: int) -> tuple[bool, bool]:
        layer = layers[index]
        has_size = layer.is_attention or graph.size(node.output) in {t.size for t in layer.outputs}
        is_narrow = kernel_precision(layer, True) in dtypes.LOW_PRECISION
        return not has_size, has_siblings and is_narrow != is_quantized

    return min(free, key=misfit)
