"""Finds the subgraphs that fusion rules propose as kernels. No finder reads a name."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from trtregions.graph import ops
from trtregions.graph.attention import Attention, attention_blocks
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.qdq.attention import attention_obstacle
from trtregions.qdq.pairs import pair_before, scale_key
from trtregions.regions.fusion.kernel_boundaries import downstream_traits
from trtregions.regions.fusion.state import Condition, Finder, Match, State

_MAX_EPILOGUE = 24
_CUTS = ops.names("Slice Split")


def single(kinds: frozenset[str]) -> Finder:
    """Return a finder of each node of `kinds` that is in no kernel yet."""
    return lambda state: ((n,) for n in state.skeleton.nodes if n.op in kinds and state.is_alone(n))


def slices(producers: frozenset[str]) -> Finder:
    """Return a finder of a node that a generated kernel can take, with the Slices of its result."""

    def find(state: State) -> Iterator[Match]:
        for node in state.skeleton.nodes:
            parts = [n for n in state.children(node) if n.op in _CUTS and state.is_open(n)]
            if parts and node.op in producers and state.is_open(node):
                yield node, *parts

    return find


def sweep(kinds: frozenset[str]) -> Finder:
    """Return a finder of each edge between nodes that a generated kernel can still take.

    It goes from the outputs back, so that what follows an edge is settled first.
    """

    def find(state: State) -> Iterator[Match]:
        for node in reversed(state.skeleton.nodes):
            if node.op in kinds and state.is_open(node):
                # A boundary ahead of a reduction has to stand before any other reader is merged.
                readers = [n for n in state.children(node)[::-1] if n.id in state.traits]
                for child in sorted(readers, key=lambda n: n.op not in ops.ROW_REDUCTIONS):
                    yield node, child
                state.traits[node.id] = downstream_traits(state, node)

    return find


def prologues(anchors: frozenset[str], kinds: frozenset[str]) -> Finder:
    """Return a finder of an anchor and a node of `kinds` before it, with the views between them.

    That node is in no kernel yet, and feeds nothing else.
    """

    def find(state: State) -> Iterator[Match]:
        for node in state.skeleton.nodes:
            for parent in state.parents(node) if node.op in anchors else ():
                run = [parent]
                while run[-1].op in ops.VIEW and len(run) < 4 and state.parents(run[-1]):
                    run.append(state.parents(run[-1])[0])
                if run[-1].op in kinds and all(
                    state.is_alone(member) and _has_one_exit(state, member) for member in run
                ):
                    yield node, *run

    return find


def epilogues(
    anchors: frozenset[str],
    kinds: frozenset[str],
    *stops: Condition,
    forks: bool = False,
    priority: Callable[[Graph, Node], tuple[int, ...]] = lambda graph, node: (),
) -> Finder:
    """Return a finder of an anchor and the longest run of `kinds` after it with one result.

    It ends where one of `stops` holds. With `forks`, it may also write a skip on its way. Where two
    anchors reach one Add, the lower `priority` wins, and then the later anchor.
    """

    def find(state: State) -> Iterator[Match]:
        found = [node for node in reversed(state.skeleton.nodes) if node.op in anchors]
        for anchor in sorted(found, key=lambda node: priority(state.graph, node)):
            if len(run := _closed_run(state, anchor, kinds, stops, forks)) > 1:
                yield run

    return find


def siblings(kinds: frozenset[str], *, most: int = 64, same_epilogue: bool = False) -> Finder:
    """Return a finder of operators that read one tensor, quantized alike, each with own weights."""

    def find(state: State) -> Iterator[Match]:
        graph = state.graph
        families: dict[Hashable, list[Node]] = defaultdict(list)
        for node in state.skeleton.nodes:
            if node.op in kinds and graph.activations(node) == [node.input(0)]:
                pair = pair_before(graph, node.input(0), ops.CAST)
                weight = graph.shape(node.input(1))
                key = (
                    node.op,
                    *node.attrs.items(),
                    (pair.source, scale_key(graph, pair.dq)) if pair else node.input(0),
                    pair_before(graph, node.input(1)) is None,
                    weight[2:] if weight else None,
                    _fused_after(state, node) if same_epilogue else None,
                )
                families[key].append(node)
        for family in families.values():
            for start in range(0, len(family) - 1, most):
                yield family[start : start + most]

    return find


def attention(state: State) -> Iterator[Match]:
    """Yield each attention block that has a fused kernel and whose inner results stay inside."""
    for block in attention_blocks(state.graph):
        nodes = _members(state, block)
        inside = {node.id for node in nodes}
        readers = (child for node in nodes[:-1] for child in state.children(node))
        is_output = any(node.id in state.skeleton.graph_outputs for node in nodes[:-1])
        closed = not is_output and all(reader.id in inside for reader in readers)
        if closed and not attention_obstacle(state.graph, block, state.target):
            yield nodes


def decoding_attention(state: State) -> Iterator[Match]:
    """Yield each attention block for one new token, with the work on its query, keys and values."""
    for block in attention_blocks(graph := state.graph):
        is_capped = any(node.op == "Tanh" for node in block.before)
        if block.lengths(graph)[0] != 1 or is_capped or _converts(graph, block.before):
            continue
        lasts = [state.skeleton.source(t) for t in (*block.scores.inputs, block.context.input(1))]
        work = [node for last in lasts for node in _operand_work(state, last)]
        sources = (p for node in work for p in state.parents(node) if p.op in ops.ROW_REDUCTIONS)
        # It takes all that work or none. Of norms, it takes only one over all heads, in one type.
        if any(graph.size(norm.output) != 1 or _converts(graph, work) for norm in sources):
            work = [node for last in lasts for node in _upstream(state, last, frozenset())]
        nodes = _members(state, block) + work
        yield sorted({n.id: n for n in nodes}.values(), key=lambda node: -graph.rank[node.id])


def _operand_work(state: State, last: Node | None) -> list[Node]:
    """Return the elementwise and layout nodes, up to `last`, that fuse into decoding attention.

    A rotation stays outside where its result is repeated for several heads, or strided.
    """
    found = _upstream(state, last, ops.MOVES | (ops.ELEMENTWISE - ops.ACTIVATION))
    is_apart = any(n.op == "Neg" for n in found) and any(_scatters(state.graph, n) for n in found)
    return _upstream(state, last, ops.MOVES - {"Expand", "Slice"}) if is_apart else found


def _converts(graph: Graph, nodes: Iterable[Node]) -> bool:
    return any(n.op in ops.CAST and graph.dtype(n.input(0)) != graph.dtype(n.output) for n in nodes)


def _members(state: State, block: Attention) -> list[Node]:
    """Return the nodes of an attention block's kernel in order, without Q/DQ.

    PyTorch guards the Softmax with IsNaN and Where, which the kernel fuses too.
    """
    guards = [child for child in state.children(block.softmax) if child.op == "IsNaN"]
    nodes = [node for node in block.nodes if node.id in state.skeleton.parents]
    return sorted(nodes + guards, key=lambda node: state.graph.rank[node.id])


def _upstream(state: State, last: Node | None, kinds: frozenset[str]) -> list[Node]:
    found = [last] if last and last.op in kinds | {"Mul"} else []
    for node in itertools.islice(found, 2 * _MAX_EPILOGUE):
        found += [p for p in state.parents(node) if p.op in kinds and p not in found]
    return found


def _scatters(graph: Graph, node: Node) -> bool:
    """Tell whether a node is an Expand or a strided Slice."""
    steps = graph.constants.value(node.input(4)) if node.op == "Slice" else None
    return node.op == "Expand" or (steps is not None and bool((steps != 1).any()))


def _has_one_exit(state: State, node: Node) -> bool:
    return len(state.children(node)) == 1 and node.id not in state.skeleton.graph_outputs


def _fused_after(state: State, node: Node) -> tuple[str, ...]:
    kernel, found = state.partition.find(node.id), []
    while same := [c for c in state.children(node) if state.partition.find(c.id) == kernel]:
        node = same[0]
        found.append(node.op)
    return tuple(found)


def _closed_run(
    state: State, anchor: Node, kinds: frozenset[str], stops: Sequence[Condition], forks: bool
) -> list[Node]:
    """Return the anchor and its longest epilogue from which only the last result leaves.

    With `forks`, a skip may leave it too.
    """
    rank, run, closed = state.graph.rank, [anchor], 1
    waiting: dict[int, Node] = {}
    while len(run) <= _MAX_EPILOGUE and run[-1].id not in state.skeleton.graph_outputs:
        if len(state.children(run[-1])) > _MAX_EPILOGUE:
            break
        waiting |= {rank[child.id]: child for child in state.children(run[-1])}
        if not waiting:
            break
        run.append(node := waiting.pop(min(waiting)))
        is_free = node.op in kinds and state.is_alone(node) and _fits(state, run)
        if not is_free or any(stop(state, run) for stop in stops):
            break
        is_affine = forks and node.op in ops.CONV_SCALES and len(state.parents(node)) == 1
        skips = is_affine and len(run) > 3 and {n.op for n in waiting.values()} <= {"Add", "Conv"}
        is_layout = node.op == "Transpose" or (node.op in ops.VIEW and closed < len(run) - 1)
        if (skips or not waiting) and not is_layout:
            closed = len(run)
    return run[:closed]


def _fits(state: State, run: Match) -> bool:
    """Tell whether the last node of `run` can be part of the anchor's epilogue.

    An epilogue works in registers, and only adds or multiplies a tensor of its own size.
    """
    graph, node = state.graph, run[-1]
    size = graph.size(node.output) or 0
    for tensor in graph.activations(node):
        if state.skeleton.source(tensor) not in run:
            if node.op not in ("Add", "Sum", "Mul") or size > (graph.size(run[0].output) or 0):
                return False
        elif state.skeleton.is_quantized(tensor) or (graph.size(tensor) or 0) < size:
            return False
    return True
