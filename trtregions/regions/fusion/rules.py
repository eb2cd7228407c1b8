"""Lists the fusion rules of each compiler.

Rules run in order, and an earlier rule's kernel is closed to later ones. Evidence "probe" is the
small graph of that rule's name in tests/regions/test_rtx_rules.py.
"""

from trtregions.graph import ops
from trtregions.graph.model import Graph
from trtregions.graph.node import Node
from trtregions.regions.fusion import conditions as c
from trtregions.regions.fusion import finders as find
from trtregions.regions.fusion.conditions import either, feeds, negate
from trtregions.regions.fusion.kernel_boundaries import ends_a_reduction, samples_twice
from trtregions.regions.fusion.state import Rule

_PROBE = "probe"
_CATALOG = "NVIDIA's Layer Fusion Catalog"
_RT_DETR = "recording of RT-DETR, TensorRT 10.7"

_RTX_REDUCTIONS = ops.ROW_REDUCTIONS | ops.GLOBAL_POOL
_AFTER_GROUP_NORM = ops.VIEW | ops.CAST | ops.names("Mul Add Relu Sigmoid")
_BUILT_IN = ops.names("Add Relu Clip Sigmoid Tanh")
_TRANSPOSE = ops.names("Transpose")
_AFTER_A_CONV = ops.ELEMENTWISE - {"Sin", "Cos"}
_AFTER_A_PRODUCT = (
    _AFTER_A_CONV - {"BatchNormalization", "Softplus", "PRelu"} | ops.VIEW | _TRANSPOSE
)
_FREE = ops.VIEW - {"Reshape"}
_REDUCED = feeds(_RTX_REDUCTIONS, _FREE | _TRANSPOSE)


def _smallest_first(graph: Graph, conv: Node) -> tuple[int, int]:
    shape = graph.shape(conv.input(1))
    return (shape[-1] or 0) if shape else 0, graph.rank[conv.id]


def _first_if_scaled(graph: Graph, conv: Node) -> tuple[int, ...]:
    """Return the sort key that decides which of two convolutions gets a shared node.

    The earlier of the two gets their Mul, and one with a scale gets their Add.
    """
    user = graph.sole_user(conv.output)
    if user and user.op in ops.ACTIVATION:
        user = graph.sole_user(user.output)
    return (0, graph.rank[conv.id]) if user and user.op == "Mul" else (1,)


def _generated(kinds: frozenset[str], evidence: str) -> list[Rule]:
    """Return the rules for what both compilers leave to their kernel generator."""
    kinds |= ops.ELEMENTWISE | ops.MOVES | ops.ROW_REDUCTIONS
    reason = "The kernel that computes a tensor also writes its slices."
    return [
        Rule("slices-with-producer", reason, evidence, find.slices(kinds), generated=True),
        Rule(
            "generated-kernel",
            "Elementwise operators, Q/DQ pairs, reductions and layout operators become one "
            "generated kernel. It ends at a reduction, unless what follows works on the same rows.",
            evidence,
            find.sweep(kinds | ops.names("GridSample RotaryEmbedding")),
            generated=True,
            boundary=either(ends_a_reduction, samples_twice),
        ),
    ]


_ATTENTION = Rule(
    "fused-attention",
    "Both MatMuls and the Softmax become one kernel, within the target's limits on type and size.",
    _PROBE,
    find.attention,
)
_SCALE = Rule(
    "product-scale",
    "A scalar factor on an operand becomes the MatMul's own scale.",
    _PROBE,
    find.prologues(ops.MATMUL, ops.names("Mul Div")),
    (c.scalar_factor, negate(c.has_weights), negate(c.reads_quantized)),
)
_PADDING = Rule(
    "pad-into-conv",
    "Zero padding becomes the convolution's own padding.",
    _PROBE,
    find.prologues(ops.CONV, ops.names("Pad")),
    (c.zero_padding,),
)

RTX = (
    Rule(
        "decoding-attention",
        "Attention for one token also fuses the work on its query, keys and values.",
        _PROBE,
        find.decoding_attention,
    ),
    _ATTENTION._replace(when=(negate(c.one_query),)),
    Rule(
        "merged-projections",
        "MatMuls that read one tensor through one scale, such as Q, K and V, run as one.",
        _PROBE,
        find.siblings(ops.MATMUL),
    ),
    Rule(
        "transpose-into-conv",
        "A convolution reads channels last, so the Transpose from a normalization costs no kernel.",
        _PROBE,
        find.prologues(ops.CONV, _TRANSPOSE),
        (c.after_a_norm, negate(c.reads_quantized), negate(c.is_1d)),
    ),
    Rule(
        "conv-epilogue",
        "A float convolution fuses with the elementwise operators after it, unless their result "
        "goes on to a reduction, a Resize or a larger tensor. A 1-D one fuses with less.",
        _PROBE,
        find.epilogues(ops.CONV, _AFTER_A_CONV, forks=True, priority=_first_if_scaled),
        (
            negate(c.runs_quantized),
            negate(feeds(_RTX_REDUCTIONS | ops.RESIZE)),
            negate(c.gates),
            c.fits_its_rank,
        ),
    ),
    Rule(
        "conv-builtin-epilogue",
        "A residual Add and a plain activation are built into a convolution, unless it is "
        "quantized with per-channel weights, or has groups of several channels.",
        _PROBE,
        find.epilogues(ops.CONV, _BUILT_IN, c.longer_than(2), c.past_the_activation),
        (negate(c.per_channel_quantized), c.plain_or_depthwise, c.fits_its_rank),
    ),
    _SCALE._replace(when=(*_SCALE.when, negate(c.attention_leaves_it))),
    Rule(
        "product-epilogue",
        "A float MatMul fuses with the elementwise operators up to the next Reshape. A reduction "
        "or a change of layout that follows takes them instead.",
        _PROBE,
        find.epilogues(ops.MATMUL, _AFTER_A_PRODUCT, c.behind_a_reshape, forks=True),
        (
            c.alone,
            negate(c.reads_quantized),
            negate(feeds(ops.CONV, ops.VIEW | _TRANSPOSE)),
            either(negate(_REDUCED), c.half_precision_skip, c.maps_an_image, c.reshaped_residual),
            either(negate(c.longer_than(1)), negate(feeds(_TRANSPOSE, _FREE)), c.maps_an_image),
        ),
    ),
    _PADDING._replace(when=(c.zero_padding, negate(c.is_1d))),
    Rule(
        "group-norm",
        "An InstanceNormalization fuses with a group norm's scale, bias and Relu or SiLU.",
        _PROBE,
        find.epilogues(ops.INSTANCE_NORM, _AFTER_GROUP_NORM, negate(c.no_residual)),
    ),
    *_generated(ops.RESIZE | ops.GLOBAL_POOL, _PROBE),
)

TENSORRT = (
    _ATTENTION._replace(evidence=f"NVIDIA's Fused Attention guide; {_RT_DETR}"),
    Rule(
        "conv-epilogue",
        "A convolution fuses with the scale, residual Add and activation after it, also where "
        "those are written out. A Q/DQ pair ends the fusion.",
        f"{_CATALOG}; recordings of ResNet-18, ResNet-50 and MobileNetV2; {_RT_DETR}",
        find.epilogues(ops.CONV, ops.POINTWISE, priority=_smallest_first),
        (negate(c.joins_another_activation),),
    ),
    Rule(
        "conv-scale",
        "Where two activations are added, they form a pointwise kernel, and each convolution "
        "fuses only with its BatchNormalization.",
        _RT_DETR,
        find.epilogues(ops.CONV, ops.names("BatchNormalization")),
    ),
    Rule(
        "sibling-convs",
        "Up to eight similar convolutions of one float tensor run as one.",
        "recording of CenterPoint, TensorRT 8.2",
        find.siblings(ops.names("Conv"), most=8, same_epilogue=True),
        (c.ungrouped, negate(c.reads_quantized)),
    ),
    Rule(
        "product-epilogue",
        "A MatMul fuses with its bias and activation, and with a residual Add unless it runs in "
        "float and a normalization follows.",
        f"recording of AlexNet, TensorRT 10; {_RT_DETR}",
        find.epilogues(ops.MATMUL, ops.ELEMENTWISE),
        (c.alone, c.has_weights, either(c.no_residual, c.ends_at_residual)),
    ),
    Rule(
        "product-bias",
        "A MatMul still fuses with its bias where the residual Add goes to another kernel.",
        _RT_DETR,
        find.epilogues(ops.MATMUL, ops.names("Add"), c.longer_than(1)),
        (c.alone, c.has_weights, c.no_residual),
    ),
    Rule(
        "merged-projections",
        "MatMuls that read one tensor through one scale, such as Q, K and V, run as one.",
        _RT_DETR,
        find.siblings(ops.MATMUL, same_epilogue=True),
    ),
    _SCALE._replace(evidence=_RT_DETR),
    _PADDING._replace(evidence="the rtx probe; no classic recording has such a Pad"),
    Rule(
        "in-place-concat",
        "Among convolutions, a Concat or Split is a view of one buffer, or a plain copy.",
        f"recording of CenterPoint, TensorRT 8.2; {_RT_DETR}",
        find.single(ops.names("Concat Split")),
        (c.read_by_a_convolution,),
    ),
    *_generated(frozenset(), _RT_DETR),
)

RULE_SETS = {"tensorrt": TENSORRT, "rtx": RTX}
