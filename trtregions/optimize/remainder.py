"""`tune`'s edit of a whole model: its FP32 remainder goes to FP16."""

from trtregions.accuracy.guard import Guard
from trtregions.cost.ranking import Meter, judge
from trtregions.errors import InputError
from trtregions.findings.attention import unfused_attention
from trtregions.graph import ops
from trtregions.match.attribution import Attribution
from trtregions.optimize.builds import Builds
from trtregions.optimize.fp16 import halved, needs_fp32
from trtregions.optimize.search import Tuner
from trtregions.rewrite.editor import FIRST_OPSET_WITH_HALF_SCALES
from trtregions.rewrite.masks import with_finite_masks
from trtregions.search.records import Effect, KeptEdit, SkippedEdit
from trtregions.targets import facts

_KIND = "convert-to-fp16"


def with_fp16_tried(
    tuner: Tuner, base: Attribution, guard: Guard | None, builds: Builds, locked: set[str]
) -> tuple[Attribution, list[SkippedEdit]]:
    """If it is kept, `tuner` has the converted model."""
    graph, (names, reason) = base.graph, _motive(base)
    is_quantized = any(node.op in ops.QDQ for node in graph.nodes)

    def skipped(why: str) -> tuple[Attribution, list[SkippedEdit]]:
        return base, [SkippedEdit(_KIND, names, reason, why)]

    if not names or (is_quantized and not base.target.ask(facts.HALF_SCALES)):
        return base, []
    if tuner.current.model.functions:
        return skipped("protected")
    if guard is None:
        return skipped("needs-calib")
    if builds.left <= 0:
        return skipped("budget")
    builds.progress("converting to FP16")
    from trtregions.rewrite.simplify import simplified  # ONNX Script takes a second to import.

    try:
        raised = simplified(graph, FIRST_OPSET_WITH_HALF_SCALES * is_quantized, fold=False)
    except InputError:
        return skipped("build-failed")
    masked = with_finite_masks(raised).graph
    protected = {node.name for node in masked.nodes if node.output in locked}
    half = halved(masked, needs_fp32(masked, guard.lab.extremes(guard.lab.fit), protected)).version
    if why := guard.refusal(half.graph):
        return skipped(why)
    if not (built := builds.attempt(half.graph, "the model in FP16")):
        return skipped("build-failed")
    effect = Effect(Meter(base).whole(), Meter(built).whole())
    if judge(*effect).winner != "b":
        return base, []
    tuner.current = half
    tuner.kept.append(KeptEdit(_KIND, names, reason, effect))
    return built, []


def _motive(base: Attribution) -> tuple[tuple[str, ...], str]:
    """The nodes that lose by FP32. There are none where the builder may narrow them itself."""
    graph = base.graph
    layers = graph.working_nodes(ops.CONV_MATMUL)
    if any(graph.dtype(layer.output) == "bf16" for layer in layers):
        return (), ""
    if blocks := [site for site in unfused_attention(base) if site.cause == "fp32"]:
        return tuple(node.name for site in blocks for node in site.nodes), blocks[0].message
    wide = [
        n.name for n in layers if graph.dtype(n.output) == "fp32" and not base.target.allows_fp16
    ]
    return tuple(wide), "The builder takes every type from the model, whose float type is FP32."
