"""Describes kernels and deployments in the public types that several results share."""

from trtregions.cost.records import KernelInfo
from trtregions.cost.totals import Costs
from trtregions.engine.kernels import Kernel
from trtregions.engine.records import Deployment
from trtregions.graph import ops
from trtregions.graph.model import Graph
from trtregions.match.attribution import Attribution


def describe_kernel(costs: Costs, kernel: Kernel, graph: Graph | None) -> KernelInfo:
    """Describe a kernel for a result, with its nodes and costs.

    Without a graph, the nodes are those that the layer's metadata names.
    """
    layer, work = kernel.layer, costs.works[kernel.id]
    nodes = [graph.nodes[i] for i in kernel.nodes] if graph else []
    if graph and not layer.only_moves:
        parts = (graph.nodes[i] for i in kernel.computed_elsewhere)
        nodes += [node for node in parts if node.op in ops.COMPOSITE]
    return KernelInfo(
        name=layer.name,
        type=layer.type or None,
        nodes=[node.name for node in nodes] if graph else list(layer.mentions),
        precision=kernel.precision,
        ms=layer.ms,
        bytes=work.bytes,
        ops=[node.op for node in nodes],
        kind=work.kind,
        writes=kernel.writes,
        macs=work.macs,
        weight_bytes=work.weight_bytes,
        estimated_ms=costs.estimates[kernel.id],
        basis=layer.basis,
    )


def describe_deployment(deployed: Attribution) -> Deployment:
    """Describe the deployed compiler and GPU, and count the kernels that are predicted."""
    target, evidence = deployed.target, deployed.engine.evidence
    predicted = sum(kernel.layer.basis == "predicted" for kernel in deployed.kernels)
    is_real = evidence.compiler == target.compiler and not predicted
    return Deployment(
        target.compiler,
        evidence.version if is_real else target.release_name,
        target.sm,
        target.gpu.name if target.gpu else None,
        target.allows_fp16 and predicted > 0,
        predicted,
    )
