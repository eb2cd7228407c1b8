"""Gets a model's layers, from a build or a recording, and attributes them."""

from __future__ import annotations

from trtregions.engine.input_shapes import optimal_shapes, recorded_shapes, shape_ranges
from trtregions.engine.layer_info import read_layer_info
from trtregions.engine.layers import Plan
from trtregions.engine.profiles import with_profile
from trtregions.errors import BuildError
from trtregions.graph.model import Graph
from trtregions.match.attribute import attribute
from trtregions.match.kernels import Attribution, Kernel
from trtregions.options import BuildOptions, Progress, Recording
from trtregions.results import KernelInfo

Source = BuildOptions | Recording


def silent(_: str) -> None:
    """The progress callback of a caller who gave none."""


def attribution_of(graph: Graph, source: Source | None, progress: Progress | None) -> Attribution:
    if isinstance(source, Recording):
        plan = read_layer_info(source.layer_info, source.build, source.opt_profile)
        if source.profile:
            plan = with_profile(plan, source.profile)
        given = optimal_shapes(shape_ranges(graph, BuildOptions(shapes=source.shapes)))
        return attribute(graph.with_input_shapes(recorded_shapes(graph, plan) | given), plan)
    plan = build(graph, source or BuildOptions(), progress or silent)
    return attribute(graph.with_input_shapes(plan.input_shapes), plan)


def build(graph: Graph, options: BuildOptions, progress: Progress) -> Plan:
    """A failure carries every blocker, where the parser names only the first."""
    from trtregions.engine.backends import build_plan, choose_job
    from trtregions.engine.gpu import current_gpu
    from trtregions.qdq.blockers import blocker_sites
    from trtregions.qdq.findings import group_sites

    try:
        return build_plan(graph, options, progress)
    except BuildError as error:
        sites = blocker_sites(graph, choose_job(options, current_gpu()).sm)
        error.findings = tuple(group_sites(site for site in sites if site.severity == "error"))
        raise


def describe_kernel(graph: Graph, kernel: Kernel) -> KernelInfo:
    layer = kernel.layer
    return KernelInfo(
        layer.name,
        layer.type or None,
        [graph.nodes[i].name for i in kernel.nodes],
        kernel.precision,
        layer.ms,
        kernel.bytes if layer.type else None,
        [graph.nodes[i].op for i in kernel.nodes],
    )
