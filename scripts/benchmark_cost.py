"""Fits the time model to the measurements in ../shared, and scores it on sources that it left out.

Usage: benchmark_cost.py    (--each lists every row)
The kernels of each row are kept in the benchmarks' work folder. Delete it after changing `predict`.
"""

import math
import sys
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np
from benchmark_data import print_table, require_shared
from latencies import Row, published_rows, recorded_rows
from scipy.optimize import least_squares
from scipy.stats import spearmanr

from trtregions.cost.estimate import terms
from trtregions.cost.fitted import FITTED, Error, Fit, Terms
from trtregions.cost.ranges import gpu_gaps, kernel_gaps, likely_range, ratio_range
from trtregions.targets.gpus import GPUS

SHORTEST_MS = 0.001  # about the profiler's resolution
FIRST_GUESS = np.array(Terms(0.003, 0.003, 1, 1, 1, 0.003))
HELD = 0.8
FROM_ONNX = ("predicted", "stand-in")


class Sample(NamedTuple):
    """A row with the terms of its kernels, and its FP16 partner if it is INT8 or FP32."""

    row: Row
    kernels: np.ndarray
    total: np.ndarray
    fp16_total: np.ndarray | None  # for INT8, of the baseline that `compare` makes
    fp16_ms: float | None

    @property
    def gpu_family(self):
        return GPUS[self.row.gpu].family

    def log_error(self, costs):
        return math.log(self.total @ costs / self.row.ms)

    def ratios(self, costs):
        """Its time over FP16's, as estimated and as measured."""
        return self.total @ costs / (self.fp16_total @ costs), self.row.ms / self.fp16_ms

    def log_ratio_error(self, costs):
        estimated, measured = self.ratios(costs)
        return math.log(estimated / measured)

    def is_new_int8_pair(self, sms):
        return bool(self.row.fp16_works) and GPUS[self.row.gpu].sm not in sms


def read_samples():
    rows = [*recorded_rows(), *(row for basis in FROM_ONNX for row in published_rows(basis))]
    fp16 = {(r.name, r.gpu, r.source, r.basis): r for r in rows if r.precision == "fp16"}

    def amounts(works, gpu):
        return np.array([terms(work, GPUS[gpu]) for work in works], float)

    for row in rows:
        kernels = amounts(row.works, row.gpu)
        partner = fp16.get((row.name, row.gpu, row.source, row.basis), row)
        if partner is row:
            yield Sample(row, kernels, kernels.sum(0), None, None)
        else:
            baseline = amounts(row.fp16_works or partner.works, row.gpu).sum(0)
            yield Sample(row, kernels, kernels.sum(0), baseline, partner.ms)


def fit_costs(samples):
    """Fit totals, ratios and recorded kernels. A publisher's many rows for one GPU count less."""
    cells = Counter((s.row.publisher, s.row.gpu) for s in samples)
    weights = np.array([cells[s.row.publisher, s.row.gpu] ** -0.5 for s in samples])
    totals = np.array([s.total / s.row.ms for s in samples])
    paired = np.array([bool(s.fp16_ms) for s in samples])
    baselines = np.array([s.fp16_total / s.fp16_ms for s in samples if s.fp16_ms]).reshape(-1, 6)
    profiled = [s for s in samples if s.row.kernel_ms is not None]

    def residuals(costs):
        errors = np.log(totals @ costs)
        yield weights * errors
        yield weights[paired] * (errors[paired] - np.log(baselines @ costs))
        for s in profiled:
            times = np.maximum(s.row.kernel_ms, SHORTEST_MS)
            yield np.log((s.kernels @ costs + profiler_ms(s.row)) / times) / np.sqrt(len(times))

    found = least_squares(
        lambda costs: np.concatenate(list(residuals(costs))),
        FIRST_GUESS,
        bounds=(0, np.inf),
        x_scale=FIRST_GUESS,
    )
    return found.x * totals.any(0)  # A term that no row has must not keep its first guess.


def profiler_ms(row):
    return max(row.kernel_ms.sum() - row.ms, 0) / len(row.kernel_ms)


def left_out(samples, group, fit=fit_costs):
    """Yield each sample with a fit to all samples outside its group."""
    for key in dict.fromkeys(map(group, samples)):
        found = fit([s for s in samples if group(s) != key])
        yield from ((s, found) for s in samples if group(s) == key)


def error_of(log_errors):
    median, held = np.median(np.abs(np.expm1(log_errors))), np.quantile(np.abs(log_errors), HELD)
    return Error(round(float(median), 2), round(math.exp(held), 2))


def int8_sms(samples):
    return tuple(sorted({GPUS[s.row.gpu].sm for s in samples if s.row.precision == "int8"}))


def costs_and_sms(samples):
    return fit_costs(samples), int8_sms(samples)


def fit_all(samples):
    """Return all that cost/fitted.py holds.

    A total's error comes from leaving out whole publishers, since each has a way of measuring.
    That cancels in a ratio, so there it comes from leaving out sources. The error of a ratio with
    unmeasured kernels is that of INT8 on the SMs that only the publisher left out has measured.
    """
    errors, by_sm, by_family = defaultdict(list), defaultdict(list), defaultdict(list)
    for s, (costs, sms) in left_out(samples, lambda s: s.row.publisher, costs_and_sms):
        errors[s.row.basis].append(s.log_error(costs))
        if s.is_new_int8_pair(sms):
            by_sm[GPUS[s.row.gpu].sm].append(s.log_ratio_error(costs))
    for s, (costs, sms) in left_out(samples, lambda s: s.row.source, costs_and_sms):
        if s.fp16_ms and not s.is_new_int8_pair(sms):
            errors["ratio"].append(s.log_ratio_error(costs))
    # An SM's pairs err together, so each SM counts alike.
    shares = np.linspace(0.05, 0.95, 10)
    errors["unmeasured-ratio"] = np.ravel([np.quantile(own, shares) for own in by_sm.values()])
    sources = defaultdict(set)
    for s, costs in left_out(samples, lambda s: s.gpu_family):
        by_family[s.gpu_family].append(s.log_error(costs))
        sources[s.gpu_family].add(s.row.source)
    bias = math.sqrt(np.mean([np.median(own) ** 2 for own in by_family.values()]))
    timed = [s.row for s in samples if s.row.kernel_ms is not None and s.row.has_latency]
    return Fit(
        Terms(*(float(f"{cost:.3g}") for cost in fit_costs(samples))),
        {basis: error_of(own) for basis, own in errors.items()},
        round(math.exp(bias), 2),
        round(float(np.median(list(map(profiler_ms, timed)))), 4),
        tuple(sorted(family for family, own in sources.items() if len(own) > 1)),
        int8_sms(samples),
    )


def unmeasured(sample, fit):
    return kernel_gaps(GPUS[sample.row.gpu], [sample.row.precision], "tensorrt", fit)


def stated_range(sample, fit):
    gaps = gpu_gaps(GPUS[sample.row.gpu], fit) + unmeasured(sample, fit)
    return likely_range(sample.total @ fit.costs, sample.row.basis, gaps, fit)


def totals_row(label, scored):
    estimates = np.array([s.total @ fit.costs for s, fit in scored])
    measured = np.array([s.row.ms for s, _ in scored])
    low, high = np.transpose([stated_range(s, fit) for s, fit in scored])
    errors, held = estimates / measured - 1, (low <= measured) & (measured <= high)
    spread = [f"{np.quantile(np.abs(errors), share):.0%}" for share in (0.5, 0.9)]
    ranges = [f"{held.mean():.0%}", f"{np.median(high / low):.2f}x"]
    return [label, len(scored), *spread, f"{np.median(errors):+.0%}", *ranges]


def print_totals(scored, title, group):
    groups = defaultdict(list)
    for sample, fit in scored:
        groups[group(sample)].append((sample, fit))
    header = [title, "Rows", "Median error", "90th percentile", "Bias", "In the range", "Its width"]
    print_table(header, [totals_row(label, own) for label, own in groups.items()])


def ratios_row(basis, scored):
    pairs = [(s, fit) for s, fit in scored if s.row.fp16_works and s.row.basis == basis]
    estimated, measured = np.transpose([s.ratios(fit.costs) for s, fit in pairs])
    low, high = np.transpose(
        [ratio_range(s.ratios(fit.costs)[0], bool(unmeasured(s, fit)), fit) for s, fit in pairs]
    )
    wrong = ((high < 1) & (measured > 1)) | ((low > 1) & (measured < 1))
    clear, held = measured <= 0.75, (low <= measured) & (measured <= high)
    error = f"{np.median(np.abs(estimated / measured - 1)):.0%}"
    called = f"{(high < 1)[clear].sum()} of {clear.sum()}"
    return [basis, len(pairs), error, f"{held.mean():.0%}", wrong.sum(), called]


def main():
    require_shared()
    samples = list(read_samples())
    scored = list(left_out(samples, lambda s: s.row.source, fit_all))
    print_totals(scored, "Kernels", lambda s: s.row.basis)
    usual = [(s, fit) for s, fit in scored if s.row.basis != "predicted"]
    print_totals(usual, "GPU family", lambda s: s.gpu_family)
    print_totals(usual, "GPU", lambda s: s.row.gpu)
    print_totals(usual, "Models", lambda s: s.row.family or "recorded")
    if "--each" in sys.argv:
        print_totals(usual, "Row", lambda s: f"{s.row.name} {s.row.gpu} {s.row.precision}")
    header = ["Kernels", "Pairs", "Median error", "In the range", "Wrong side", "Clear wins called"]
    print_table(header, [ratios_row(basis, scored) for basis in FROM_ONNX])
    ranks = [
        spearmanr(s.kernels @ fit.costs, s.row.kernel_ms)[0]
        for s, fit in scored
        if s.row.kernel_ms is not None
    ]
    print(f"Rank correlation of kernels: median {np.median(ranks):.2f}, worst {min(ranks):.2f}.")
    fit = fit_all(samples)
    print(f"Fitted to all: {fit}\nThat is {'' if fit == FITTED else 'not '}what the source has.")


if __name__ == "__main__":
    main()
