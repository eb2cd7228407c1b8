"""Describes one engine for the page's script: nodes, kernels, findings and the graph's layout."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from trtregions.cost.totals import Costs
from trtregions.engine.kernels import Kernel
from trtregions.engine.records import TensorInfo
from trtregions.engine.wiring import Wiring
from trtregions.findings.checks import placement_sites
from trtregions.findings.records import Finding, Place
from trtregions.findings.sites import group_sites
from trtregions.findings.without_graph import reformat_reasons
from trtregions.graph import ops
from trtregions.graph.model import Graph
from trtregions.graph.walks import origin
from trtregions.match.attribution import Attribution
from trtregions.qdq.pairs import pair_of
from trtregions.report import wording
from trtregions.report.edge_kernels import EdgeKernels
from trtregions.report.layout import lay_out
from trtregions.report.picture import Picture
from trtregions.report.wording import visible
from trtregions.results.json_form import plain
from trtregions.text.phrases import spelled_shape

_MOST_TENSORS = 16  # of one node


def pane(
    attribution: Attribution,
    findings: Sequence[Finding] | None = None,
    leaf_of: Mapping[int, int] | None = None,
    changed: Collection[int] = (),
    notable: Collection[int] = (),
) -> dict[str, Any]:
    """Return the JSON data from which the page shows one engine.

    `changed` holds kernel ids. No fold hides those kernels, `notable` nodes or a finding behind
    others.
    """
    graph, costs, homes = attribution.graph, Costs.of(attribution), attribution.homes
    if findings is None:
        findings = group_sites(placement_sites(attribution), costs)
    flagged = {i for f in findings if f.severity != "note" for i in node_ids(graph, f.nodes)}
    picture = Picture(graph)
    edge_kernels, anchors = EdgeKernels(picture, attribution), picture.anchors()
    stands_out = {anchors[i] for i in notable}
    looks = [
        (node.op, attribution.precision_of(node), homes[node.id] in changed, node.id in flagged)
        + (node.id,) * (node.id in stands_out)
        for node in (graph.nodes[i] for i in picture.nodes)
    ]
    folds = picture.folds(looks, homes)
    owners = {i: (homes[i], (leaf_of or {}).get(i)) for i in picture.nodes}
    names = (t for node in graph.nodes for t in (*node.inputs, *node.outputs))
    tensors = {t: i for i, t in enumerate(dict.fromkeys([*graph.inputs, *graph.outputs, *names]))}
    reasons = reformat_reasons(attribution.kernels, Wiring(attribution.engine, attribution.kernels))
    return {
        "model": visible(graph.label),
        "time": plain(costs.time()),
        "inputs": [tensors[name] for name in graph.inputs],
        "outputs": [tensors[name] for name in graph.outputs],
        "tensors": [[visible(name), _file_type(graph, name)] for name in tensors],
        "nodes": [
            {
                "name": visible(node.name),
                "op": visible(node.op),
                "fate": attribution.fates[node.id],
                "kernel": homes[node.id],
                "region": (leaf_of or {}).get(node.id),
                "anchor": anchors[node.id],
                "in": [tensors[t] for t in node.inputs[:_MOST_TENSORS] if t],
                "out": [tensors[t] for t in node.outputs[:_MOST_TENSORS] if t],
                "working": node.id in graph.working,
                "mark": "Q" if node.op in ops.QUANTIZE else "DQ" if node.op in ops.QDQ else "",
                "flagged": node.id in flagged,
            }
            for node in graph.nodes
        ],
        "weightPairs": {i: pairs for i in picture.nodes if (pairs := _weight_pairs(graph, i))},
        "edges": [
            [edge.tail, edge.head, edge.marks, [tensors[t] for t in edge.tensors]]
            for edge in picture.edges
        ],
        "kernels": [kernel_row(costs, k, reasons.get(k.id)) for k in attribution.kernels],
        "findings": [finding_card(found, graph, tensors) for found in findings],
        "changed": sorted(changed),
        "full": lay_out(picture, owners, edge_kernels, []),
        "folded": lay_out(picture, owners, edge_kernels, folds) if folds else None,
    }


def finding_card(
    found: Finding, graph: Graph | None = None, tensors: Mapping[str, int] | None = None
) -> dict[str, Any]:
    """Return a finding's card on the page, with its places. `tensors` gives each tensor's id."""

    def described(place: Place) -> dict[str, Any]:
        return {
            "message": visible(place.message),
            "fix": visible(place.fix),
            "gain": place.gain_ms,
            "nodes": node_ids(graph, place.nodes) if graph else [],
            "qdq": node_ids(graph, place.qdq) if graph else [],
            "kernels": place.kernels,
            "tensor": (tensors or {}).get(place.tensor or ""),
        }

    return {
        "code": found.code,
        "severity": found.severity,
        "cost": wording.cost(found),
        "gainFor": found.gain_for and visible(found.gain_for),
        "message": visible(found.message),
        "fix": visible(found.fix),
        "otherFixes": len(wording.fixes(found)) - 1,
        "places": list(map(described, found.places)),
    }


def node_ids(graph: Graph, names: Iterable[str]) -> list[int]:
    """Return the ids of those names that are nodes of a graph."""
    return [graph.by_name[name].id for name in names if name in graph.by_name]


def kernel_row(costs: Costs, kernel: Kernel, reason: str | None) -> dict[str, Any]:
    """Return a kernel's row in the page's table. `reason` says why a Reformat exists."""
    layer, work = kernel.layer, costs.works[kernel.id]
    return {
        "name": visible(layer.name),
        "type": visible(layer.type),
        "kind": work.kind,
        "precision": kernel.precision,
        "writes": kernel.writes,
        "group": costs.precision_class(kernel),
        "ms": layer.ms,
        "estimated_ms": costs.estimates[kernel.id],
        "bytes": work.bytes,
        "weight_bytes": work.weight_bytes,
        "inputs": wording.tensors([TensorInfo(*tensor) for tensor in layer.inputs]),
        "outputs": wording.tensors([TensorInfo(*tensor) for tensor in layer.outputs]),
        "tactic": visible(layer.tactic or ""),
        "reason": reason and visible(reason),
        "predicted": layer.basis == "predicted",
        "nodes": kernel.nodes,
        "mentions": kernel.computed_elsewhere,
    }


def _weight_pairs(graph: Graph, node_id: int) -> list[int]:
    constants = (t for t in graph.nodes[node_id].inputs if t and not graph.is_activation(t))
    makers = (origin(graph, tensor, ops.COMMUTING) for tensor in constants)
    pairs = (pair_of(graph, dq) for dq in makers if dq and dq.op in ops.DEQUANTIZE)
    return [node.id for pair in pairs for node in pair.nodes]


def _file_type(graph: Graph, tensor: str) -> str:
    dims = spelled_shape(graph.shape(tensor) or ())
    return f"{graph.dtype(tensor) or '?'} {dims}".strip()
