"""Removes the pairs that cost accuracy and gain no time."""

from collections.abc import Sequence
from typing import NamedTuple

from trtregions.accuracy.diagnosis import NOTICEABLE
from trtregions.cost.gains import Gains
from trtregions.metrics.scores import Scores
from trtregions.plan.moves import Move, apply_moves
from trtregions.plan.plan import Plan
from trtregions.plan.steps import Steps
from trtregions.qdq.sites import qdq_sites
from trtregions.search.builds import Built
from trtregions.search.candidates import Candidates
from trtregions.search.context import Context
from trtregions.search.effects import effects
from trtregions.search.forecast import extra_ms
from trtregions.search.judge import Judge, is_worse, speed_verdict
from trtregions.search.records import Effect

_RUINOUS = 0.01  # a loss that no saved copy is worth


class Removal(NamedTuple):
    """Some pairs' removal, and the plan and the scores after it."""

    moves: list[Move]
    plan: Plan
    scores: Scores


def remove_harmless_pairs(
    built: Built, scores: Scores, judge: Judge, context: Context
) -> tuple[Plan, Scores]:
    """Remove the idle pairs whose removal loses no accuracy, whatever that does to the engine."""
    if not (moves := _idle_pairs(built, context)):
        return built.plan, scores
    removal = _harmless(built.plan, scores, moves, judge, context)
    _record(removal, built.plan, scores, context)
    return removal.plan, removal.scores


def remove_costly_pairs(
    built: Built, scores: Scores, judge: Judge, context: Context
) -> tuple[Built, Scores]:
    """Remove idle pairs together if that helps accuracy, except those that a build shows to pay."""
    moves = _idle_pairs(built, context)
    while moves and context.builds.left > 0:
        removal = _harmless(built.plan, scores, moves, judge, context)
        gain = removal.scores.means - scores.means
        after = (
            context.builds.attempt(removal.plan, "fewer pairs")
            if gain.max() >= NOTICEABLE
            else None
        )
        if not after:
            break
        found = effects(built.engine, after.engine, removal.moves)
        slower = [move for move, effect in zip(removal.moves, found, strict=True) if _slows(effect)]
        if not (paying := _affordable(built, scores, slower, judge)):
            _record(removal, built.plan, scores, context)
            return after, removal.scores
        moves = [move for move in removal.moves if move not in paying]
    return built, scores


def _idle_pairs(built: Built, context: Context) -> list[Move]:
    """Return a removal for each pair, or each reader of one, that no 8-bit kernel needs."""
    gains, steps, moves = Gains(built.engine), Steps(built.lowered), []
    for site in qdq_sites(built.lowered.graph):
        if gains.is_needed(site):
            idle = ((pair, gains.idle_ports(site, pair.dq)) for pair in site.pairs if pair.q)
            removals = [steps.remove(pair, ports) for pair, ports in idle if ports]
        else:
            removals = [steps.remove(pair) for pair in site.pairs]
        move = Move("remove-pair", "", [site.first], removals)
        if move.is_possible and not context.protects(built.lowered, move.affects):
            moves.append(move)
    return moves


def _harmless(
    plan: Plan, before: Scores, moves: list[Move], judge: Judge, context: Context
) -> Removal:
    """Make the removals that lose no accuracy. Some pairs clip as training did."""
    context.say("removing pairs that gain no time")
    edited = apply_moves(plan, moves)
    scores = judge.evaluator.score_if_finite(edited)
    if scores and not is_worse(scores, before) and judge.is_similar(edited):
        return Removal(moves, edited, scores)
    candidates = Candidates(context, with_idle_pairs=False)
    moves = candidates.accurate(plan, moves)
    context.history.skipped += candidates.still_skipped()
    edited = apply_moves(plan, moves)
    return Removal(moves, edited, judge.evaluator.score(edited))


def _affordable(built: Built, scores: Scores, removals: Sequence[Move], judge: Judge) -> set[Move]:
    """Return the removals whose pairs could stay, since they do no grave harm."""
    groups = [[built.plan.quantizers[move.steps[0].edges[0]]] for move in removals]
    losses = judge.evaluator.losses(built.plan, groups, scores) if groups else []
    return {move for move, found in zip(removals, losses, strict=True) if found.loss < _RUINOUS}


def _slows(effect: Effect) -> bool:
    before, after = effect
    if before.kernel_ms is not None and after.kernel_ms is not None:
        return speed_verdict(effect) == "slower"
    return (
        after.kernels > before.kernels
        or after.low_precision_ops < before.low_precision_ops
        or after.attention_fused < before.attention_fused
    )


def _record(removal: Removal, plan: Plan, before: Scores, context: Context) -> None:
    if removal.moves:
        reason = (
            f"No Conv or MatMul needs these pairs. Without them, accuracy goes from "
            f"{before.accuracy:.4f} to {removal.scores.accuracy:.4f}."
        )
        nodes = (node for move in removal.moves for node in move.nodes)
        edges = (edge for move in removal.moves for edge in move.edges)
        context.history.keep("remove-pair", nodes, reason, "accuracy", edges)
        extra = extra_ms(plan, removal.plan, context.builds.target)
        context.history.credit(1, removal.scores.accuracy - before.accuracy, extra)
