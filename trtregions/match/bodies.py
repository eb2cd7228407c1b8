"""Finds the kernels of the layers inside an If, a Loop or a Scan, and how often each runs.

The compiler names only the owner in such kernels, but emits them in the order of the body.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

from trtregions.engine.kernels import Kernel, kernel_precision
from trtregions.engine.layers import Layer
from trtregions.graph import dtypes, ops
from trtregions.graph.attention import Attention, attention_blocks
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.subgraphs import bodies_around
from trtregions.graph.trips import runs_of, runs_of_body
from trtregions.qdq.precision import operand_fault

Mentions = tuple[int, ...]


def with_inner_layers(
    graph: Graph, layers: Sequence[Layer], mentions: Sequence[Mentions]
) -> list[Mentions]:
    """Return each kernel's mentions, with the Conv and MatMul nodes that hide behind an owner."""
    found, named = list(mentions), {node for own in mentions for node in own}
    by_owner: dict[int, list[Node]] = defaultdict(list)
    for node in sorted(graph.working_nodes(ops.HAS_8_BIT_KERNELS), key=lambda n: _place(graph, n)):
        if node.key in graph.scopes and node.id in graph.live and node.id not in named:
            by_owner[graph.producers[bodies_around(graph, node)[-1].owner].id].append(node)
    owners = {graph.producers[key].id: key for key in graph.bodies}
    contexts = {block.context.id: block for block in attention_blocks(graph)} if by_owner else {}
    for owner, nodes in by_owner.items():
        family = {i for i in owners if owner in (i, _outermost(graph, graph.nodes[i]).id)}
        free = [i for i, x in enumerate(layers) if x.multiplies and family.intersection(found[i])]
        homes: dict[int, int] = {}
        for node in nodes:
            home = _shared_kernel(node, contexts, homes, layers)
            if home is None and free:
                free.remove(home := _likeliest(graph, node, free, layers))
            if home is not None:
                homes[node.id], found[home] = home, (*found[home], node.id)
    return found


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


def _outermost(graph: Graph, node: Node) -> Node:
    around = bodies_around(graph, node)
    return graph.producers[around[-1].owner] if around else node


def _place(graph: Graph, node: Node) -> list[int]:
    """Return a key that sorts nodes as they are emitted: a then-branch ahead of its else."""
    path = [graph.rank[node.id]]
    for body in bodies_around(graph, node):
        path[:0] = graph.rank[graph.producers[body.owner].id], body.attribute == "else_branch"
    return path


def _shared_kernel(
    node: Node, contexts: dict[int, Attention], homes: dict[int, int], layers: Sequence[Layer]
) -> int | None:
    """Return the fused attention kernel that already holds the first MatMul of a node's block."""
    home = homes.get(contexts[node.id].scores.id) if node.id in contexts else None
    return home if home is not None and layers[home].is_attention else None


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
