"""Tensors that are written wider, or more often, than they need to be."""

from collections.abc import Iterator

from trtregions.cost.savings import Saving, narrowed, removed
from trtregions.engine.kernels import Kernel
from trtregions.findings.lookups import (
    converters,
    floats,
    homes,
    last_kernel,
    leaves_out,
    moves_between,
    must_stay_float,
    narrow,
    only_converts,
    requantizes_apart,
    skip_dequantizers,
)
from trtregions.findings.sites import Site
from trtregions.graph import dtypes, ops
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.graph.walks import destinations, origin, parameter
from trtregions.match.attribution import Attribution
from trtregions.qdq.pairs import pair_before, quantizers_of, scale_key
from trtregions.qdq.precision import operand_pairs
from trtregions.targets import facts

_FLOAT_CONV_FIXES = {
    "batch-norm": "Fold the BatchNormalization into the convolution before you quantize.",
    "activation": "Put one Q/DQ pair directly after the activation, for all its readers.",
    "requantized": "Put a Q/DQ pair where its kernel ends, for all its readers.",
    "pool": "Put a Q/DQ pair ahead of the pool, so that both run in 8 bits.",
    "float-reader": "If that reader can take 8 bits, put a Q/DQ pair ahead of it.",
}


def float_skip(attribution: Attribution, add: Node) -> tuple[Node, int] | None:
    """The 8-bit convolution that `add` finishes, and the position of its float skip input."""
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
    """Whether `kernel` is the convolution's own, or the only one to read its float result."""
    own = attribution.kernel_of(conv) if conv.op in ops.CONV else None
    if own is None or last_kernel(attribution, conv) is kernel:
        return own is not None
    readers = {k.id for t in floats(own.layer.outputs) for k in attribution.readers.get(t.name, ())}
    return readers == {kernel.id} and not kernel.layer.multiplies


def later_quantizers(graph: Graph, add: Node) -> list[Node]:
    return quantizers_of(graph, add.output, ops.ACTIVATION | ops.CARRIES_Q | ops.COMMUTING)


def unquantized_residuals(attribution: Attribution) -> Iterator[Site]:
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
    """The 8-bit convolution that writes a skip in float for its sake, and a pool on the way."""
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


def rival_quantizers(graph: Graph, tensor: str) -> list[Node]:
    """The Q nodes that quantize the values of `tensor`, if their scales differ."""
    found = quantizers_of(graph, tensor, ops.SAME_VALUES)
    for user in graph.users(tensor):
        if user.op == "Concat":
            found += quantizers_of(graph, user.output)
    return found if len({scale_key(graph, q) for q in found}) > 1 else []


def several_scales(attribution: Attribution) -> Iterator[Site]:
    graph = attribution.graph
    makers = [n for n in graph.order if n.id in graph.working and n.op not in ops.SAME_VALUES]
    for tensor in (*graph.inputs, *(t for node in makers for t in node.outputs if t)):
        quantizers = rival_quantizers(graph, tensor)
        maker = graph.producers.get(tensor)
        if not quantizers or (maker and maker.op in ops.DEQUANTIZE):
            continue
        # The compiler merges Qs of equal scale, which shows it where the file has no values.
        if any(
            parameter(graph, q, 1) is None and attribution.fates[q.id] != "kernel"
            for q in quantizers
        ):
            continue
        own = homes(attribution, [maker] if maker else [])
        kernels = list({k.id: k for k in (*own, *converters(attribution, quantizers))}.values())
        written = [t for kernel in kernels for t in narrow(kernel.layer.outputs)]
        if len(written) > 1 or len(homes(attribution, quantizers)) > 1:
            yield Site(
                "multiple-scales",
                "",
                f"The tensor {tensor} is quantized with "
                f"{len({scale_key(graph, q) for q in quantizers})} scales, so it is written once "
                "for each, and its readers cannot merge.",
                "Give these quantizers one scale: the largest.",
                [maker] if maker else [],
                quantizers,
                _one_scale_savings(attribution, kernels or homes(attribution, quantizers)),
            )


def _one_scale_savings(attribution: Attribution, kernels: list[Kernel]) -> list[Saving]:
    """An 8-bit Conv then quantizes as it writes. Any other writer keeps one of its copies."""
    alone = [kernel for kernel in kernels if only_converts(attribution, kernel)]
    writers = [kernel for kernel in kernels if kernel not in alone]
    absorbs = any(k.layer.multiplies and k.precision in dtypes.LOW_PRECISION for k in writers)
    savings = removed(alone if absorbs else alone[1:]) + [Saving(kernel) for kernel in alone[:1]]
    for kernel in writers:
        spare = sum(tensor.bytes or 0 for tensor in narrow(kernel.layer.outputs)[1:])
        savings.append(
            narrowed(kernel, kernel.layer.outputs) if absorbs else Saving(kernel, bytes=spare)
        )
    return savings


def float_outputs(attribution: Attribution) -> Iterator[Site]:
    graph = attribution.graph
    for tensor in graph.outputs:
        maker, quantizers = graph.producers.get(tensor), quantizers_of(graph, tensor)
        kernel = attribution.kernel_of(maker) if maker else None
        if maker and kernel and quantizers and floats(kernel.layer.outputs):
            yield Site(
                "float-output",
                "",
                f"The tensor {tensor} is a model output and is quantized, so it is written twice.",
                "If it is a debugging aid, remove it from the outputs.",
                [maker],
                quantizers,
                [
                    Saving(kernel, bytes=floats(kernel.layer.outputs)[0].bytes or 0),
                    *removed(converters(attribution, quantizers)),
                ],
            )


def float_readers(attribution: Attribution, kernel: Kernel) -> list[tuple[Node, Node]]:
    """The producers in `kernel` and their readers outside it, where no Q lies between."""
    graph = attribution.graph
    return [
        (node, user)
        for node in attribution.members(kernel)
        if node.id in graph.working and node.op not in ops.QDQ
        for user in destinations(graph, node.output, ops.VIEW | ops.CAST)
        if attribution.homes[user.id] not in (None, kernel.id)
    ]


def convs_that_write_float(attribution: Attribution) -> Iterator[Site]:
    graph = attribution.graph
    for conv in graph.order:
        if conv.op not in ops.CONV or not attribution.is_low_precision(conv):
            continue
        kernel = last_kernel(attribution, conv)
        # On RTX the convolution itself always writes float; only its second kernel counts.
        if not kernel or (requantizes_apart(attribution, conv) and kernel.layer.multiplies):
            continue
        written = floats(kernel.layer.outputs)
        crossings = float_readers(attribution, kernel) if written else []
        if requantizes_apart(attribution, conv) and not kernel.nodes:
            crossings = [(conv, user) for user in destinations(graph, conv.output, ops.COMMUTING)]
        readers = [
            user
            for _, user in crossings
            if not float_skip(attribution, user)
            and not must_stay_float(attribution, user, attribution.precision_of(conv))
            and not (user.op in ops.CONV_MATMUL and any(operand_pairs(graph, user)))  # wasted-qdq
        ]
        is_apart = kernel.layer.is_predicted and any(leaves_out(graph, conv, r) for r in readers)
        if not written or not readers or is_apart:
            continue
        # Where the next kernel quantizes the values anyway, that kernel is the avoidable cost.
        following = [
            k
            for k in homes(attribution, readers)
            if narrow(k.layer.outputs) and not k.layer.multiplies
        ]
        cause = "float-reader"
        reader = next((r for r in readers if attribution.kernel_of(r) in following), readers[0])
        savings = [narrowed(kernel, written)]
        quantizers = [n for k in following for n in attribution.members(k) if n.op in ops.QUANTIZE]
        if reader.op == "BatchNormalization":
            cause = "batch-norm"
        elif following:
            cause = "activation" if reader.op in ops.ACTIVATION else "requantized"
        elif reader.op in ops.POOL - ops.CARRIES_Q and not requantizes_apart(attribution, conv):
            quantizers = quantizers_of(graph, reader.output, ops.COMMUTING)
            cause = "pool" if quantizers else cause
        for other in following:
            fuses = cause in ("batch-norm", "activation") or only_converts(attribution, other)
            savings.append(Saving(other, True) if fuses else narrowed(other, other.layer.inputs))
        if cause == "pool":
            savings = _pool_savings(attribution, kernel, reader, quantizers)
        ending = ", whose kernel then quantizes." if following else "."
        yield Site(
            "conv-writes-float",
            cause,
            f"The 8-bit convolution {conv.name} writes {written[0].dtype}, for {reader.name}"
            + (", whose result is then quantized." if cause == "pool" else ending),
            _FLOAT_CONV_FIXES[cause],
            [conv, reader],
            quantizers,
            savings,
            severity="warning" if quantizers or following else "note",
        )


def _pool_savings(
    attribution: Attribution, kernel: Kernel, pool: Node, quantizers: list[Node]
) -> list[Saving]:
    skips = skip_dequantizers(attribution, kernel)
    wide = kernel.layer.outputs + (kernel.layer.inputs if skips else ())
    return [
        narrowed(kernel, wide),
        *(narrowed(k, (*k.layer.inputs, *k.layer.outputs)) for k in homes(attribution, [pool])),
        *removed(skips + converters(attribution, quantizers) + moves_between(attribution, kernel)),
    ]


def misaligned_channels(attribution: Attribution) -> Iterator[Site]:
    graph = attribution.graph
    for conv in graph.order:
        kernel = attribution.kernel_of(conv) if conv.op == "Conv" else None
        alignment = facts.CHANNEL_GROUPS.get(kernel.precision or "") if kernel else None
        weight = graph.shape(conv.input(1)) if alignment else None
        if not kernel or not alignment or not weight or len(weight) < 3 or None in weight:
            continue
        outputs, per_group = weight[0] or 0, weight[1] or 0
        groups = conv.attrs.get("group", 1)
        read = next((t for t in kernel.layer.inputs if len(t.dims) == len(weight)), None)
        size = (read.bytes or 0) if read else 0
        if groups > 1:
            if (
                kernel.precision in dtypes.LOW_PRECISION
                and read
                and read.dims[1] > groups * per_group
            ):
                yield Site(
                    "misaligned-channels",
                    "padded-groups",
                    f"The grouped convolution {conv.name} reads {read.dims[1]} channels in "
                    f"place of {groups * per_group}: the 8-bit kernel pads every group.",
                    "It has no fast FP8 kernel: quantize it to INT8, or leave it in FP16."
                    if facts.kernels_for(kernel.precision or "").needs_whole_channel_groups
                    else "Time the model with its depthwise convolutions left in FP16.",
                    [conv],
                    savings=[
                        Saving(kernel, bytes=size - size * groups * per_group // read.dims[1])
                    ],
                )
        elif (
            per_group > facts.IMAGE_CHANNELS and per_group % alignment and read and read.dims[1] > 0
        ):
            padded = -(-per_group // alignment) * alignment
            yield Site(
                "misaligned-channels",
                "channels",
                f"{conv.name} maps {per_group} channels to {outputs} in {kernel.precision}, and "
                f"Tensor Cores take them in groups of {alignment}.",
                f"Where you can change the architecture, try {padded} channels, and time both.",
                [conv],
                savings=[Saving(kernel, bytes=size * (padded - per_group) // read.dims[1])],
                severity="note",
            )
