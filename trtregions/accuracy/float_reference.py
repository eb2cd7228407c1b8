"""Sets up the float model that a plan is measured against."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from trtregions.accuracy import faults
from trtregions.accuracy.options import MeasureOptions
from trtregions.accuracy.originals import original_weights
from trtregions.accuracy.plausibility import require_plausible
from trtregions.accuracy.reference import ReferenceOutputs
from trtregions.data.samples import Samples
from trtregions.data.split import Split
from trtregions.graph.model import Graph
from trtregions.plan.lift import lift
from trtregions.plan.plan import Plan
from trtregions.qdq.blockers import is_quantized
from trtregions.simulate.simulator import Simulator

_BATCHES_TO_VET = 4


def reference_for(
    plan: Plan,
    reference: Graph | None,
    samples: Samples,
    split: Split,
    options: MeasureOptions,
    survey: faults.Survey | None = None,
) -> tuple[ReferenceOutputs, Plan, list[str]]:
    """Run the float model that `plan` is to be measured against.

    Without `reference`, that is the plan's own model with nothing rounded. The results are its
    outputs, the plan with the reference's weights where it has only codes, and notes for the user.
    A `survey` is for a plan that computes what the reference does, and is filled on the way.
    """
    notes = [*samples.notes, *filter(None, [options.device_note])]
    has_codes = bool(plan.model.stored_weights)
    if plan.model.source.has_activation_qdq:
        seen = faults.extremes(Simulator.exact(plan), samples, split.scales[:_BATCHES_TO_VET])
        require_plausible(plan.model.source, seen, samples[split.scales[0]])
    simulator = Simulator.exact(lift(reference) if reference else plan)
    twin = functools.partial(Simulator.exact(plan).run, watch=survey.watch) if survey else None
    outputs = ReferenceOutputs(simulator, plan.graph, samples, split, options, twin)
    if has_codes and reference:
        plan = _with_original_weights(plan, simulator.plan, outputs, split.scales[:2])
    elif has_codes:
        notes.append(
            "Weights are stored quantized, so what they have lost does not show. "
            "Give the float model with --reference."
        )
    if reference and is_quantized(reference):
        notes.append("The reference has Q/DQ itself, and was run without it.")
    return outputs, plan, notes


def _with_original_weights(
    plan: Plan, reference: Plan, outputs: ReferenceOutputs, batches: Sequence[int]
) -> Plan:
    """Adopt the reference's weights, unless that does harm, as where a quantizer rescaled them."""
    restored = replace(plan, weights=original_weights(plan, reference))
    if not restored.weights:
        return plan
    with_them, without = (
        outputs.score(Simulator.exact(each), batches).by_part.min() for each in (restored, plan)
    )
    return restored if with_them >= without else plan
