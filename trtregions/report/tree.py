"""Writes the text of `inspect`. It can run to thousands of lines, so it does not use rich."""

from trtregions.report import wording
from trtregions.results.inspection import Inspection
from trtregions.text import phrases

_BAR_WIDTH = 40


def inspection_text(result: Inspection, include_all: bool, verbose: bool) -> str:
    """Return the region tree and its statistics as plain text."""
    op_of = {node.name: node.op for node in result.nodes}
    rules = f", {result.rules} rules" if result.rules else ""
    lines = [f"{result.model}: {result.search} search{rules}", ""]
    for region in result.regions:
        if not (include_all or region.quantizable):
            continue
        indent = "" if region.parent is None else "    "
        size = phrases.count(len(region.nodes), "node")
        line = f"{indent}{region.kind} {region.id}  [{region.pattern}]  {size}"
        if region.kind == "leaf":
            kinds = [
                op_of[name].replace("DequantizeLinear", "DQ").replace("QuantizeLinear", "Q")
                for name in region.nodes
            ]
            line += f": {phrases.listing(kinds, 12, ' ')}"
        lines.append(line + (f"  ({', '.join(region.rules)})" if region.rules else ""))
        if verbose:
            lines.append(f"{indent}    inputs: {', '.join(region.inputs)}")
            lines.append(f"{indent}    outputs: {', '.join(region.outputs)}")
            if region.kind == "leaf":
                lines += [f"{indent}    - {name} ({op_of[name]})" for name in region.nodes]

    summary = result.summary
    lines += [
        "",
        f"Regions    {summary.leaves} leaf, {summary.composites} composite; "
        f"{phrases.count(summary.patterns, 'leaf pattern')}",
        f"They hold  {summary.coverage:.1%} of {summary.working_nodes:,} working nodes "
        f"({summary.nodes:,} in all)",
        f"Leaf size  min {summary.min_size}, max {summary.max_size}, mean {summary.mean_size:.1f}",
    ]
    tallest = max(summary.histogram.values(), default=1)
    for nodes, leaves in summary.histogram.items():
        lines.append(f"{nodes:>9}  {'#' * -(-leaves * _BAR_WIDTH // tallest)} {leaves}")
    if summary.hidden:
        lines.append(
            f"Hidden: {phrases.count(summary.hidden, 'region')} without a quantizable operator. "
            "--include-all-regions shows them."
        )
    return "\n".join(map(wording.visible, lines))
