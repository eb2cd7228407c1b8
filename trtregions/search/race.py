"""Finds the fastest format that meets the floor, as `--precision auto` does."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

from trtregions.cost.ranges import ratio_range
from trtregions.cost.ranking import MIN_NOISE, estimated_ratio
from trtregions.errors import AccuracyError, BuildError
from trtregions.plan.opsets import OpsetError
from trtregions.qdq.formats import FP16
from trtregions.search.builds import Built
from trtregions.search.context import Context
from trtregions.search.pruning import CannotWinError
from trtregions.search.search import Outcome

# Searches in one precision. It may give up on a share of FP16's time that it cannot stay under.
Contender = Callable[[Context, float | None], Outcome]


class Winner(NamedTuple):
    """The fastest outcome, and what became of each format."""

    outcome: Outcome
    precision: str
    reason: str


def fastest(fp16: Outcome, contenders: Mapping[str, Contender]) -> Winner:
    """Search in each format that may still win. One has to gain more than two builds differ by."""
    context, builds = fp16.context, fp16.context.builds
    best, chosen, to_beat, fates = fp16, FP16, 1 - MIN_NOISE, []
    budget, is_timed = builds.left, builds.options.time
    how = "measured" if is_timed else "estimated"
    for precision, search in contenders.items():
        builds.left, label = budget, precision.upper()
        own = dataclasses.replace(context, history=context.history.branch())
        # Where a timing will decide, an estimate rules out only what its whole range does.
        hope = ratio_range(to_beat, has_kernel_gaps=True)[1] if is_timed else to_beat
        try:
            outcome = search(own, hope)
        except CannotWinError as error:
            fates.append(_given_up(label, error.ratio))
        except OpsetError:
            fates.append(f"the model cannot be converted to the opset of {label}")
        except AccuracyError:
            fates.append(f"{label} cannot meet the floor")
        except BuildError as error:
            fates.append(f"{label} does not build ({str(error).splitlines()[-1].strip()})")
        else:
            ratio = _time_ratio(outcome.best, fp16.best)
            if ratio is None:
                fates.append(f"nothing shows {label} to be faster")
                continue
            fates.append(f"{label} is {how} at {ratio:.2f} of FP16's time")
            if ratio < to_beat:
                best, chosen, to_beat = outcome, precision, ratio * (1 - MIN_NOISE)
    lead = f"{chosen.upper()} is the fastest that meets the floor"
    return Winner(best, chosen, f"{lead}: {'; '.join(fates)}.")


def _given_up(label: str, ratio: float) -> str:
    if ratio >= 1:
        return f"no part is estimated to pay in {label}"
    return f"{label} was given up at an estimated {ratio:.2f} of FP16's time"


def _time_ratio(built: Built, fp16: Built) -> float | None:
    """Return a quantized engine's time over FP16's: measured if it was timed, else estimated."""
    ours, theirs = built.signals(), fp16.signals()
    if built.plan.quantizers and not built.engine.narrow_layers:
        return None
    if ours.latency and theirs.latency:
        return ours.latency.median / theirs.latency.median
    estimate = estimated_ratio(ours, theirs)
    return estimate[0] if estimate else None
