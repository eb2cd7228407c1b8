"""Starts the search from a model that has Q/DQ already, as `tune` does."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from trtregions.accuracy.evaluator import Evaluator
from trtregions.accuracy.options import MeasureOptions
from trtregions.accuracy.reference import ReferenceOutputs
from trtregions.engine.deployment import target_for
from trtregions.engine.input_shapes import sized
from trtregions.errors import InputError
from trtregions.evidence.build import require_buildable, require_parsed
from trtregions.graph.load import ModelLike, load_graph
from trtregions.graph.node import Node
from trtregions.graph.save import check_destination
from trtregions.metrics.scores import Scores
from trtregions.plan.float_model import Edge
from trtregions.plan.hidden_activations import restore_activations
from trtregions.plan.lift import lift
from trtregions.plan.lower import lower
from trtregions.plan.plan import Plan
from trtregions.plan.repairs import REASONS, repair
from trtregions.search.floor import Floor
from trtregions.search.judge import Judge
from trtregions.search.request import Request
from trtregions.search.search import Start, search
from trtregions.search.session import Finished, open_session
from trtregions.search.tracker import Stage

_USUAL_BUILDS = 5


class Tuned(NamedTuple):
    """The outcome of a search from a quantized model, and what it took to get that to build."""

    finished: Finished
    test_before: Scores | None  # of the user's model, on the same samples
    first_scores: Scores | None  # after the repairs
    was_repaired: bool
    overruled: list[str]  # the nodes that were repaired although --keep names them
    reference: str | None  # its label
    similarity: float | None  # of the result to the user's model


def tune_model(
    model: ModelLike, request: Request, reference: "ModelLike | None", min_similarity: float | None
) -> Tuned:
    """Repair a quantized model where the parser would refuse it, and search from there."""
    request.require_data({"--min-similarity": min_similarity, "--reference": reference})
    graph = request.load(model)
    float_model = None if reference is None else load_graph(reference)
    if float_model:
        check_destination(request.output, float_model)
    floors = [flag for flag, value in request.floors.items() if value is not None]
    if floors and request.max_builds < 2 + request.options.time:
        raise InputError(f"{floors[0]} needs a build of the restored model. Raise --max-builds.")
    kept = {node.key for node in request.kept_nodes(graph)}
    target = target_for(request.options, graph)
    require_parsed(graph, target)

    with open_session(request, graph, target) as session:
        session.say.expect(*[Stage.BUILD] * min(request.max_builds, _USUAL_BUILDS))
        source = sized(graph, session.options)
        restored, repairs = restore_activations(source)
        evaluator, given = session.evaluator(lift(restored), float_model)
        if target.takes_zero_points and repairs:  # Only the reference needed the activations.
            given, repairs = replace(lift(source), weights=given.weights), {}
        plan, more = repair(given, target)
        repairs |= more
        for kind, nodes in repairs.items():
            session.history.keep(kind, nodes, REASONS[kind], "build", _edges_of(given, nodes))
        judge = scores = None
        if evaluator:
            session.say("running the original model", Stage.HALVES)
            judge = _judge_for(given, evaluator, request, min_similarity)
            scores = _scores_after_repairs(plan, judge) if repairs else judge.before
        if scores and judge and judge.before:
            session.history.credit(len(repairs), scores.accuracy - judge.before.accuracy)
        if request.options.backend == "predict":
            require_buildable(lower(plan).model, target)
        start = Start(plan, "the repaired model" if repairs else "the model", scores, is_users=True)
        # Nothing would show what an edit behind a plugin costs.
        unseen = evaluator.reference.reach.blocked if evaluator else frozenset()
        protected = kept | graph.inside_functions | unseen
        finished = session.finish(search(start, session.context(judge, protected)))
        overruled = [node.name for nodes in repairs.values() for node in nodes if node.key in kept]
        similarity = judge.similarity(finished.outcome.best.plan) if judge else None
        label = float_model.label if float_model else None
        before = evaluator.test(given) if evaluator else None
        return Tuned(finished, before, scores, bool(repairs), overruled, label, similarity)


def _edges_of(plan: Plan, nodes: Iterable[Node]) -> list[Edge]:
    """Return the edges of the pairs that these Q and DQ nodes belong to."""
    keys, sites = {node.key for node in nodes}, plan.model.sites
    touched = {key for key, site in sites.items() if any(n.key in keys for n in site.nodes)}
    return [edge for edge, quantizer in plan.quantizers.items() if quantizer.site in touched]


def _judge_for(
    given: Plan, evaluator: Evaluator, request: Request, min_similarity: float | None
) -> Judge:
    floor = None
    if request.min_accuracy is not None or request.min_agreement:
        floor = Floor.of(request.min_accuracy, request.min_agreement, evaluator)
    before, simulator = evaluator.score(given), evaluator.simulator(given)
    judged = evaluator.split._replace(scales=[], test=[])
    options = MeasureOptions("values" if request.measure.task == "values" else "auto")
    outputs = ReferenceOutputs(simulator, given.graph, evaluator.samples, judged, options)
    return Judge(evaluator, floor, before, outputs, min_similarity)


def _scores_after_repairs(plan: Plan, judge: Judge) -> Scores:
    if not judge.is_similar(plan):
        raise InputError(
            "The repairs that TensorRT needs bring the outputs' similarity to "
            f"{judge.similarity(plan):.4f}, below --min-similarity {judge.min_similarity:g}. Lower "
            "that limit, or quantize the float model symmetrically."
        )
    return judge.evaluator.score(plan)
