"""Scales a target's estimates to a time that the user measured on it."""

import dataclasses

from trtregions.cost.fitted import FITTED
from trtregions.cost.totals import Costs
from trtregions.engine.measurements import Measurement
from trtregions.errors import InputError
from trtregions.match.attribution import Attribution
from trtregions.targets.target import Anchor


def anchor_to(measured: Measurement, engine: Attribution) -> Anchor:
    """Return the anchor with which the engine's estimate equals its measured time."""
    estimate = Costs.of(on_anchor(engine, None)).estimated_ms()
    if not estimate:
        raise InputError(
            f"{engine.graph.label} has no estimate to scale, because some of its sizes are hidden. "
            "Leave out --latency and --latency-file."
        )
    ms = max(measured.ms - FITTED.profiler_ms * measured.profiled_kernels, measured.ms / 2)
    return Anchor(ms / estimate, ms, measured.source)


def on_anchor(engine: Attribution, anchor: Anchor | None) -> Attribution:
    """Return the engine with its estimates scaled as `anchor` says."""
    return dataclasses.replace(engine, target=engine.target._replace(anchor=anchor))


def own_anchor(engine: Attribution, name: str) -> Anchor | None:
    """Return the anchor that an engine's own latency or profile gives, or else its target's."""
    costs, latency = Costs.of(engine), engine.engine.latency
    if engine.target.anchor or not costs.estimated_ms() or not (latency or costs.is_measured):
        return engine.target.anchor
    if latency:
        measured = Measurement(latency.median, f"the latency of {name}")
    else:
        measured = Measurement(costs.total_ms() or 0, f"the profile of {name}", len(engine.kernels))
    return anchor_to(measured, engine) if measured.ms else None
