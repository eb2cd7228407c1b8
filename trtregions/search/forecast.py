"""Predicts a plan's engine and its time, with neither scales nor a build."""

from typing import NamedTuple

from trtregions.cost.totals import Costs
from trtregions.match.attribution import Attribution
from trtregions.plan.lower import Lowered, outline
from trtregions.plan.plan import Plan
from trtregions.predict.deployed import predicted
from trtregions.targets.target import Target


class Forecast(NamedTuple):
    """The engine that classic TensorRT is expected to make of a plan."""

    lowered: Lowered
    engine: Attribution
    ms: float  # estimated, and 0 where that is unknown


def forecast(plan: Plan, target: Target) -> Forecast:
    """Predict a plan's engine on the target's GPU."""
    lowered = outline(plan)
    engine = predicted(lowered.graph, target._replace(compiler="tensorrt"))
    return Forecast(lowered, engine, Costs.of(engine).estimated_ms() or 0.0)


def extra_ms(before: Plan, after: Plan, target: Target) -> float | None:
    """Return how much longer one plan's engine is estimated to take than another's."""
    old, new = (forecast(plan, target).ms for plan in (before, after))
    return new - old if old and new else None
