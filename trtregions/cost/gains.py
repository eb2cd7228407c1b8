"""Estimates the time that a Q/DQ pair saves: what its kernels would take more without it."""

from collections.abc import Iterable

from trtregions.cost.totals import Costs
from trtregions.engine.kernels import Kernel
from trtregions.graph import dtypes, ops
from trtregions.graph.node import Node
from trtregions.graph.walks import Port, ports_reading
from trtregions.match.attribution import Attribution
from trtregions.qdq.sites import QdqSite

_FP16_BITS = 16


class Gains:
    """What each Q/DQ pair does for the speed of one engine."""

    def __init__(self, attribution: Attribution) -> None:
        self._attribution, self._costs = attribution, Costs.of(attribution)

    def serves(self, site: QdqSite) -> list[Node]:
        """Return the operators that run in 8 bits because of a pair, or narrow their weights."""
        attribution, graph = self._attribution, self._attribution.graph
        found = [
            node
            for node in site.layers(graph)
            if attribution.is_low_precision(node) or attribution.weight_only(node)
        ]
        # A skip, a pool or a Concat keeps a chain of convolutions in 8 bits.
        for reader in site.readers(graph) if site.first.id in graph.working else ():
            kernel = attribution.kernel_of(reader)
            if reader.op == "Concat":
                found += [reader] if self._is_among_convs(reader) else []
            elif reader.op not in ops.CONV_MATMUL | ops.QDQ and kernel:
                found += [reader] if self._reads_8_bits(kernel, reader) else []
        return found

    def is_needed(self, site: QdqSite) -> bool:
        """Tell whether a pair saves time, or would if the layer that it feeds were mended."""
        attribution, graph = self._attribution, self._attribution.graph
        if site.layers(graph) or self.serves(site):
            return True
        # An 8-bit attention kernel writes 8 bits only.
        writer = attribution.kernel_of(site.first) if site.q else None
        return bool(writer and writer.layer.is_attention and writer.writes in dtypes.LOW_PRECISION)

    def idle_ports(self, site: QdqSite, dq: Node) -> list[Port]:
        """Return the readers of a needed pair that could as well have the float values."""
        graph = self._attribution.graph
        needy = {node.id for node in (*site.layers(graph), *self.serves(site))}
        return [
            (user, position)
            for user, position in ports_reading(graph, dq.output)
            if needy and user.id not in needy and user.op not in ops.CARRIES_DQ | ops.CARRIES_Q
        ]

    def saved_ms(self, nodes: Iterable[Node]) -> float | None:
        """Return the time that these operators' kernels save over FP16, if sizes are known."""
        kernels = {k.id: k for node in nodes if (k := self._attribution.kernel_of(node))}
        gains = [self._gain(kernel) for kernel in kernels.values()]
        return None if None in gains else sum(filter(None, gains), 0.0)

    def _reads_8_bits(self, kernel: Kernel, reader: Node) -> bool:
        attribution = self._attribution
        if kernel.layer.is_myelin:
            # Generated code dequantizes on the way in, which pays only between convolutions.
            return reader.op in ops.CLASSIC_LAYERS | {"Add"} and self._is_among_convs(reader)
        return attribution.is_low_precision(reader)

    def _is_among_convs(self, node: Node) -> bool:
        """Tell whether a node's result reaches a convolution in 8 bits."""
        graph, through = (
            self._attribution.graph,
            ops.ACTIVATION | ops.CARRIES_Q | ops.CAST | ops.QDQ,
        )
        pending, seen = [(node, node.op == "Concat")], set()
        while pending:
            maker, is_narrow = pending.pop()
            for user in graph.children(maker):
                if user.op in ops.CLASSIC_LAYERS and is_narrow:
                    return True
                if user.op in through and user.id not in seen:
                    seen.add(user.id)
                    pending.append((user, is_narrow or user.op in ops.QDQ))
        return False

    def _gain(self, kernel: Kernel) -> float | None:
        work, now = self._costs.works[kernel.id], self._costs.estimates[kernel.id]
        tensors = (*kernel.layer.inputs, *kernel.layer.outputs)
        narrow = [t for t in tensors if t.dtype in dtypes.LOW_PRECISION and t.bytes]
        stored = filter(None, map(self._attribution.weight_only, self._attribution.members(kernel)))
        weight_bits = min(dtypes.bits(next(stored, work.precision) or "fp16"), _FP16_BITS)
        wide = work._replace(
            precision="fp16",
            bytes=(work.bytes or 0) + sum(2 * t.size - (t.bytes or 0) for t in narrow),
            weight_bytes=(work.weight_bytes or 0) * _FP16_BITS // weight_bits,
        )
        then = self._costs.estimate(kernel, wide)
        return None if now is None or then is None else max(then - now, 0.0)
