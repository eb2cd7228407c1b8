"""Defines the small predicates that fusion rules chain.

Each looks at a match: the anchor, such as a Conv or MatMul, and then the nodes proposed for its
kernel. Where a shape or type is missing, they assume the usual.
"""

from trtregions.graph import ops
from trtregions.graph.walks import origin
from trtregions.qdq.pairs import is_per_tensor, pair_before
from trtregions.qdq.precision import expect
from trtregions.regions.fusion.state import Condition, Match, State


def negate(condition: Condition) -> Condition:
    """Return a condition that holds where `condition` does not."""
    return lambda state, match: not condition(state, match)


def either(*conditions: Condition) -> Condition:
    """Return a condition that holds where any of `conditions` does."""
    return lambda state, match: any(condition(state, match) for condition in conditions)


def feeds(kinds: frozenset[str], moves: frozenset[str] = ops.VIEW) -> Condition:
    """Return a condition that holds where the match's result goes to one of `kinds`.

    On the way it may pass only `moves`, Casts and the start of a norm.
    """
    through = moves | ops.CAST | ops.names("Pow Mul Sub")
    return lambda state, match: any(n.op in kinds for n in state.users(match[-1], through))


def longer_than(steps: int) -> Condition:
    """Return a condition that holds where more than `steps` nodes follow the anchor."""
    return lambda _, match: len(match) - 1 > steps


def alone(state: State, match: Match) -> bool:
    """Tell whether no rule has put the anchor into a kernel yet."""
    return state.is_alone(match[0])


def plain_or_depthwise(state: State, match: Match) -> bool:
    """Tell whether the convolution has one group, or one input channel in each group."""
    weight = state.graph.shape(match[0].input(1))
    return ungrouped(state, match) or not weight or weight[1:2] == (1,)


def is_1d(state: State, match: Match) -> bool:
    """Tell whether the anchor is a 1-D convolution.

    Such a convolution runs as a 2-D one, between two Reshapes that little can pass.
    """
    return len(state.graph.shape(match[0].output) or ()) == 3


def fits_its_rank(state: State, match: Match) -> bool:
    """Tell whether the convolution can take this epilogue at its rank.

    A 1-D one takes no residual, and nothing that ends in a gate or a HardSwish.
    """
    is_gate = match[-1].op == "Mul" and len(state.parents(match[-1])) == 2
    passes = no_residual(state, match) and not is_gate and match[-1].op != "HardSwish"
    return passes or not is_1d(state, match)


def behind_a_reshape(state: State, match: Match) -> bool:
    """Tell whether a Reshape, written or implied, cuts the last node off from the MatMul.

    A MatMul works on rows. The Reshape back to a batch or an image sinks as far as it can.
    """
    node, shape = match[-1], state.graph.shape(match[0].output) or ()
    if node.op in ops.VIEW:
        before, after = (state.graph.shape(t) or () for t in (node.input(0), node.output))
        return [size for size in before if size != 1] != [size for size in after if size != 1]
    if len(shape) > 3 and not (maps_an_image(state, match) and no_residual(state, match)):
        return True
    is_gated = node.op == "Mul" and any("Sigmoid" in parent.op for parent in state.parents(node))
    is_plain = len(shape) < 3 or (len(shape) == 3 and shape[0] in (1, None))
    return not is_plain and (is_gated or node.op == "HardSwish")


def maps_an_image(state: State, match: Match) -> bool:
    """Tell whether the MatMul applies weights to one image: a 4-D tensor with a batch of 1."""
    shape = state.graph.shape(match[0].output) or ()
    return len(shape) == 4 and shape[0] == 1 != shape[1] and has_weights(state, match)


def reshaped_residual(state: State, match: Match) -> bool:
    """Tell whether the match holds a residual and ends in a view, such as a Reshape."""
    return match[-1].op in ops.VIEW and not no_residual(state, match)


def past_the_activation(_: State, match: Match) -> bool:
    """Tell whether the last node comes directly after an activation function."""
    return match[-2].op in ops.ACTIVATION


def gates(state: State, match: Match) -> bool:
    """Tell whether the result is broadcast over a larger tensor, as in squeeze and excitation."""
    size = state.graph.size(match[-1].output)
    users = [user for user in state.children(match[-1]) if user.op in ops.ELEMENTWISE]
    return bool(size) and any((state.graph.size(user.output) or 0) > (size or 0) for user in users)


def reads_quantized(state: State, match: Match) -> bool:
    """Tell whether the anchor's first input comes from a DQ."""
    return pair_before(state.graph, match[0].input(0)) is not None


def runs_quantized(state: State, match: Match) -> bool:
    """Tell whether the target should run the anchor in 8 bits or fewer."""
    return expect(state.graph, match[0], state.target).is_quantized


def per_channel_quantized(state: State, match: Match) -> bool:
    """Tell whether the anchor runs quantized, with more than one scale for its weights."""
    weight = pair_before(state.graph, match[0].input(1))
    per_channel = bool(weight and not is_per_tensor(state.graph, weight.dq))
    return per_channel and runs_quantized(state, match)


def has_weights(state: State, match: Match) -> bool:
    """Tell whether the anchor's second operand is a weight, not an activation."""
    return not state.graph.is_activation(match[0].input(1))


def ungrouped(_: State, match: Match) -> bool:
    """Tell whether the convolution has a single group."""
    return bool(match[0].attrs.get("group", 1) == 1)


def no_residual(state: State, match: Match) -> bool:
    """Tell whether the nodes after the anchor read no activation from outside the match."""
    inside = {node.id for node in match}
    sources = (state.skeleton.source(t) for n in match[1:] for t in state.graph.activations(n))
    return all(source and source.id in inside for source in sources)


def scalar_factor(state: State, match: Match) -> bool:
    """Tell whether the last node has one constant operand, and that is a scalar."""
    graph, node = state.graph, match[-1]
    factors = [tensor for tensor in node.inputs if not graph.is_activation(tensor)]
    return len(factors) == 1 and graph.size(factors[0]) in (1, None)


def zero_padding(state: State, match: Match) -> bool:
    """Tell whether the last node, a Pad, pads with zeros."""
    pad = match[-1]
    fill = state.graph.constants.value(pad.input(2))
    return pad.attrs.get("mode", "constant") == "constant" and (fill is None or not fill.any())


def ends_at_residual(state: State, match: Match) -> bool:
    """Tell whether at most a Relu follows the residual, and no float norm competes for it."""
    if match[-1].op not in ("Add", "Relu") or len(match) > 4:
        return False
    return reads_quantized(state, match) or not feeds(ops.NORM)(state, match)


def one_query(state: State, match: Match) -> bool:
    """Tell whether the attention scores are for a single query token."""
    return (state.graph.shape(match[0].output) or ())[-2:-1] == (1,)


def attention_leaves_it(state: State, match: Match) -> bool:
    """Tell whether a scalar factor stays outside the fused attention kernel that reads it.

    Fused attention takes no factor where it has a mask, or the operand is cut or joined.
    """
    kernel = state.partition.find(match[0].id)
    fused = [c.op for c in state.children(match[0]) if state.partition.find(c.id) == kernel]
    path = [match[-1]]
    while len(path) < 8 and path[-1].op not in ops.MATMUL and state.parents(path[-1]):
        path.append(state.parents(path[-1])[0])
    is_cut = any(node.op in ("Slice", "Split", "Concat") for node in path)
    return any(is_cut or op in ("Add", "Where") for op in fused)


def half_precision_skip(state: State, match: Match) -> bool:
    """Tell whether a 16-bit result is read by both a norm that widens it and a later residual."""
    users = state.users(match[-1], ops.VIEW)
    return (
        state.graph.dtype(match[-1].output) in ("fp16", "bf16")
        and any(user.op in ("LayerNormalization", "Cast") for user in users)
        and any(user.op == "Add" for user in users)
    )


def after_a_norm(state: State, match: Match) -> bool:
    """Tell whether the last node reads a normalization's result, through views and Q/DQ."""
    source = origin(state.graph, match[-1].input(0), ops.VIEW | ops.QDQ)
    return bool(source and source.op in ops.NORM)


def joins_another_activation(state: State, match: Match) -> bool:
    """Tell whether the epilogue is an activation that an Add combines with a second one."""
    kernel = {node.id for node in match}
    for node in [*match[1:], *state.children(match[-1])]:
        if node.op == "Add" and not any(map(state.skeleton.is_quantized, node.inputs)):
            parents = state.parents(node)
            if len(parents) == 2 and any(parent.id in kernel for parent in parents):
                return all(p.op == "Mul" and len(state.children(p)) == 1 for p in parents)
    return False


def read_by_a_convolution(state: State, match: Match) -> bool:
    """Tell whether a convolution reads the anchor's result."""
    return any(child.op in ops.CONV for child in state.children(match[0]))
