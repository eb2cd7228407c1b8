"""Groups a plan's quantizers into the units that get more bits together, and ranks those."""

import math
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from trtregions.accuracy.evaluator import Evaluator
from trtregions.accuracy.screening import Stakes
from trtregions.cost.changes import changes
from trtregions.cost.gains import Gains
from trtregions.graph import dtypes, ops
from trtregions.graph.attention import attention_blocks
from trtregions.graph.disjoint import DisjointSets
from trtregions.graph.node import Node
from trtregions.graph.walks import origin
from trtregions.metrics.scores import Scores
from trtregions.metrics.tasks.tally import USUAL_FLOORS
from trtregions.plan.float_model import Edge, Quantizer
from trtregions.plan.plan import Plan
from trtregions.search.floor import Floor
from trtregions.search.forecast import Forecast

_LEAST_MS = 1e-6


@dataclass(frozen=True, eq=False)
class Unit:
    """Quantizers that only pay together: of layers that share an input, or of attention."""

    quantizers: list[Quantizer]
    edges: list[Edge]
    nodes: list[Node]
    follows: Node | None  # the 8-bit attention that cannot do without its pair
    loss: float = 0.0
    task_cost: str | None = None  # in words, where it harms the task
    saved_ms: float = 0.0

    @property
    def bits(self) -> int:
        return min(dtypes.bits(each.group.format.dtype) for each in self.quantizers)

    @property
    def price(self) -> float:
        """What it costs to give the unit up: the time that it saves, and never nothing."""
        return max(self.saved_ms, _LEAST_MS)

    @property
    def reason(self) -> str:
        more = f", together with {len(self.nodes) - 1} more" if self.nodes[1:] else ""
        cost = self.task_cost or f"{self.loss:.2g} of accuracy"
        gain = f"for {self.saved_ms:.2g} ms estimated" if self.saved_ms > 0 else "and saved no time"
        return f"In {self.bits} bits, {self.nodes[0].name} cost about {cost}{more}, {gain}."


def with_their_attention(every: Sequence[Unit], units: Sequence[Unit]) -> list[Unit]:
    """Add the attention blocks whose fused kernel needs one of these units' pairs."""
    needed, chosen = {unit.follows.id for unit in units if unit.follows}, set(units)
    return [u for u in every if u in chosen or any(node.id in needed for node in u.nodes)]


def ranked(
    units: list[Unit],
    start: Forecast,
    scores: Scores,
    evaluator: Evaluator,
    floor: Floor,
) -> list[Unit]:
    """Return the units, first those that lose the most accuracy for the time that they save."""
    lowered, plan, gains = start.lowered, start.lowered.plan, Gains(start.engine)

    def saved_ms(unit: Unit) -> float:
        sites = filter(None, map(lowered.site_of, unit.quantizers))
        return gains.saved_ms(node for site in sites for node in gains.serves(site)) or 0.0

    # Top-1 follows the built-in measure. A small class or a few objects need not.
    has_rare_things = scores.task and scores.task.kind in USUAL_FLOORS
    demands = floor.open_task_demands(scores) if has_rare_things else []
    if scores.task and scores.task.kind == "detections" and not floor.is_bound_by_task(scores):
        demands = []  # Any rounding flips some boxes, which would hide what each unit loses.
    watched = sorted({demand.group for demand in demands if demand.group is not None})
    units = [replace(unit, saved_ms=saved_ms(unit)) for unit in units]
    kept_share = -floor.least_gap / (floor.gap(scores) - floor.least_gap)  # The gap is above 0.
    stakes = Stakes([unit.price for unit in units], kept_share)
    losses = evaluator.losses(plan, [unit.quantizers for unit in units], scores, watched, stakes)
    weight = max(map(floor.weight, demands), default=0.0)
    rated = []
    for unit, found in zip(units, losses, strict=True):
        loss = max(found.loss, found.distortion, weight * found.task_loss)
        cost = f"{found.task_loss:.2g} of {demands[0].name}" if found.task_loss else None
        rated.append(replace(unit, loss=loss, task_cost=cost))
    return sorted(rated, key=lambda unit: -unit.loss / unit.price)


def settled(units: Sequence[Unit], before: Forecast, after: Forecast, gain: float) -> list[Unit]:
    """Share out among widened units what they changed together: the time, and `gain` in accuracy.

    The ranking knew only each one's own kernels, and not the conversions that come around them.
    """
    graph, owners = after.engine.graph, {n.key: unit for unit in units for n in unit.nodes}
    keys = ((graph.rank[node.id], after.lowered.source_key(node)) for node in graph.nodes)
    by_rank = {rank: owners[key] for rank, key in keys if key in owners}
    extra = dict.fromkeys(units, 0.0)
    for old, new in changes(before.engine, after.engine)[0] if by_rank else ():
        nodes = (graph.by_name.get(node.name) for node in new.nodes or old.nodes)
        ranks = [graph.rank[node.id] for node in nodes if node] or [0]
        own = {by_rank[rank] for rank in ranks if rank in by_rank}
        own = own or {by_rank[min(by_rank, key=lambda rank: abs(rank - ranks[0]))]}
        for unit in own:
            extra[unit] += (new.ms - old.ms) * unit.price / math.fsum(each.price for each in own)
    loss = sum(unit.loss for unit in units)
    scale = gain / loss if gain > 0 and loss > 0 else 1.0
    return [replace(unit, loss=unit.loss * scale, saved_ms=extra[unit]) for unit in units]


def units_of(plan: Plan, protected: Container[str]) -> list[Unit]:
    """Return a plan's units in the graph's order, without those that touch a protected node."""
    graph, sets, blocks = plan.graph, DisjointSets[object](), attention_blocks(plan.graph)
    quantizers = [each for each in plan.edges if not plan.touches(each, protected)]
    for block in blocks:
        sets.join([block.scores.id, block.context.id])
    for each in quantizers:
        sets.join([each, *(layer.id for layer in plan.layers(each))])
    members = defaultdict(list)
    for each in quantizers:
        members[sets.of(each)].append(each)
    contexts, units = {block.context.id for block in blocks}, []
    for own in members.values():
        nodes = [layer for each in own for layer in plan.layers(each)] or plan.readers(own[0])
        nodes = nodes or [plan.model.node(plan.edges[own[0]][0].node)]  # It is a model's output.
        writers = (origin(graph, each.tensor, ops.COMMUTING) for each in own)
        follows = next((writer for writer in writers if writer and writer.id in contexts), None)
        edges = [edge for each in own for edge in plan.edges[each]]
        units.append(Unit(own, edges, list({node.id: node for node in nodes}.values()), follows))
    return units
