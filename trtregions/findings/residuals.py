"""Finds and fixes residual Adds whose float skip keeps an 8-bit convolution writing float."""

from collections.abc import Iterator

from trtregions.cost.savings import Saving, narrowed, removed
from trtregions.engine.kernels import Kernel
from trtregions.findings.lookups import (
    converters,
    floats,
    homes,
    last_kernel,
    moves_between,
    requantizes_apart,
    skip_dequantizers,
)
from trtregions.findings.sites import Site
from trtregions.graph import dtypes, ops
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.walks import origin
from trtregions.match.attribution import Attribution
from trtregions.plan.moves import Move
from trtregions.plan.steps import Steps
from trtregions.qdq.pairs import (
    pair_before,
    quantizers_of,
)


def float_skip(attribution: Attribution, add: Node) -> tuple[Node, int] | None:
    """Return the 8-bit convolution that `add` finishes, and the position of its float skip."""
    graph, kernel = attribution.graph, attribution.kernel_of(add)
    if add.op != "Add" or len(graph.activations(add)) != 2 or not kernel:
        return None
    through = ops.UNARY_EPILOGUE | (ops.QDQ if requantizes_apart(attribution, add) else set())
    for position in (0, 1):
        conv = origin(graph, add.input(1 - position), through)
        if not conv or not _is_finished_by(attribution, conv, kernel):
            continue
        # Where the Add has a kernel of its own, that also reads the convolution's float result.
        own = int(attribution.kernel_of(conv) is not kernel)
        is_float = not pair_before(graph, add.input(position), ops.CARRIES_DQ)
        if (
            is_float
            and attribution.is_low_precision(conv)
            and len(floats(kernel.layer.inputs)) > own
        ):
            other = origin(graph, add.input(position), ops.UNARY_EPILOGUE)
            if not (other and _is_finished_by(attribution, other, kernel)):
                return conv, position
    return None


def _is_finished_by(attribution: Attribution, conv: Node, kernel: Kernel) -> bool:
    """Tell whether `kernel` is the convolution's own, or the only one to read its result."""
    own = attribution.kernel_of(conv) if conv.op in ops.CONV else None
    if own is None or last_kernel(attribution, conv) is kernel:
        return own is not None
    readers = {k.id for t in floats(own.layer.outputs) for k in attribution.readers.get(t.name, ())}
    return readers == {kernel.id} and not kernel.layer.multiplies


def later_quantizers(graph: Graph, add: Node) -> list[Node]:
    """Return the Qs that quantize an Add's result, after its activation."""
    return quantizers_of(graph, add.output, ops.ACTIVATION | ops.CARRIES_Q | ops.COMMUTING)


def unquantized_residuals(attribution: Attribution) -> Iterator[Site]:
    """Find the float skips where a pair would save time."""
    graph = attribution.graph
    for add in graph.working_nodes({"Add"}):
        found = float_skip(attribution, add)
        if not found:
            continue
        conv, position = found
        skip = add.input(position)
        after, own = later_quantizers(graph, add), quantizers_of(graph, skip)
        # Where neither side is wanted in 8 bits, a pair would save nothing.
        if after or own:
            (kernel,) = homes(attribution, [add])
            savings = [narrowed(kernel, (*kernel.layer.inputs, *kernel.layer.outputs))]
            savings += removed(converters(attribution, [*own, *after]))
            if not requantizes_apart(attribution, add):
                savings += _writers_of(attribution, skip)
            fix = "Put a Q/DQ pair on the skip input."
            if (
                not requantizes_apart(attribution, add)
                and attribution.kernel_of(conv) is not kernel
            ):
                fix = "Put a Q/DQ pair on each of its inputs."
            yield Site(
                "unquantized-residual",
                "",
                f"{add.name} adds the float tensor {skip} to the 8-bit convolution {conv.name}.",
                fix + (" Reuse the pair that the skip already has." if own else ""),
                [add, conv],
                [*own, *after],
                savings,
                tensor=skip,
            )


def _writers_of(attribution: Attribution, skip: str) -> list[Saving]:
    """Return what the convolution that writes a skip, and a pool on the way, would save."""
    graph, path = attribution.graph, []
    node = graph.producers.get(skip)
    while node and node.op in ops.CARRIES_Q:
        path.append(node)
        node = graph.producers.get(node.input(0))
    writer = attribution.kernel_of(node) if node else None
    if not writer or not writer.layer.multiplies or writer.precision not in dtypes.LOW_PRECISION:
        return []
    pools = homes(attribution, path)
    return [
        narrowed(writer, writer.layer.outputs),
        *(narrowed(k, (*k.layer.inputs, *k.layer.outputs)) for k in pools),
        *removed(move for k in (writer, *pools) for move in moves_between(attribution, k)),
        *removed(skip_dequantizers(attribution, writer)),
    ]


def fix_residual(site: Site, attribution: Attribution, steps: Steps) -> Iterator[Move]:
    """Quantize the skip."""
    graph, add = attribution.graph, site.nodes[0]
    found = float_skip(attribution, add)
    if not found:
        return
    conv, position = found
    shares_type = not requantizes_apart(attribution, conv)
    if shares_type and not later_quantizers(graph, add):
        return  # The result stays in float, so the skip would only be dequantized again.
    other = origin(graph, add.input(position), ops.UNARY_EPILOGUE)
    if shares_type and other and other.op in ops.CONV and graph.sole_user(add.input(position)):
        # Either of two convolutions can take the Add. The pair belongs on the shortcut.
        sizes = [graph.size(node.input(1)) or 0 for node in (conv, other)]
        position = 1 - position if sizes[0] < sizes[1] else position
    # An Add that has a kernel of its own needs both of its inputs in 8 bits.
    is_apart = attribution.kernel_of(add) is not attribution.kernel_of(conv)
    positions = (0, 1) if shares_type and is_apart else (position,)
    pairs = [step for i in positions for step in steps.quantize(add.input(i), [(add, i)])]
    yield Move("quantize-residual", site.message, [add], pairs, in_team=shares_type)
