"""Carries a plan over to a later opset."""

from dataclasses import replace

from trtregions.errors import InputError
from trtregions.plan.lift import lift
from trtregions.plan.lower import lower
from trtregions.plan.plan import Plan
from trtregions.prepare.masks import with_finite_masks


class OpsetError(InputError):
    """A model cannot be converted to a later opset."""


def with_opset(plan: Plan, opset: int, finite_masks: bool = False) -> Plan:
    """Return the same quantization on a model that has at least `opset`, and no functions."""
    from trtregions.prepare.simplify import simplified

    try:
        graph = simplified(lower(plan).model, opset, fold=False)
    except InputError as error:
        raise OpsetError(str(error)) from None
    raised = lift(with_finite_masks(graph) if finite_masks else graph)
    weights = {n: values for n, values in plan.weights.items() if n in raised.model.stored_weights}
    return replace(raised, weights=weights, float_reasons=plan.float_reasons)
