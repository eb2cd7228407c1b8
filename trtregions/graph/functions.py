"""Inlines local functions, as TensorRT's parser does."""

from collections.abc import Iterable, Iterator

from onnx import FunctionProto, ModelProto, NodeProto

from trtregions.errors import InputError
from trtregions.graph.constants import inner_nodes

MAX_DEPTH = 64
_Key = tuple[str, str, str]


def inline_functions(model: ModelProto, max_nodes: int) -> ModelProto:
    """Return a copy without calls, in which node `mm` of call `block1` is named `block1/mm`."""
    from onnx import inliner

    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    if _expanded_size(model.graph.node, functions, {}, 0) > max_nodes:
        raise InputError(f"The model's functions expand to more than {max_nodes:,} nodes.")
    try:
        inlined = inliner.inline_local_functions(model, convert_version=True)
    except Exception as error:  # The inliner's C++ errors have no common Python type.
        raise InputError(f"Cannot inline the model's functions: {error}") from None
    names = list(_expanded_names(model.graph.node, functions, ""))
    if len(names) == len(inlined.graph.node):  # An opset conversion may have added nodes.
        for node, name in zip(inlined.graph.node, names, strict=True):
            node.name = name
    return inlined


def _key(node: NodeProto) -> _Key:
    return node.domain, node.op_type, node.overload


def _expanded_size(
    nodes: Iterable[NodeProto],
    functions: dict[_Key, FunctionProto],
    sizes: dict[_Key, int],
    depth: int,
) -> int:
    if depth > MAX_DEPTH:
        raise InputError(
            f"The model's functions call themselves, or nest more than {MAX_DEPTH} deep."
        )
    total = 0
    for outer in nodes:
        for key in map(_key, (outer, *inner_nodes(outer))):
            if key in functions and key not in sizes:
                sizes[key] = _expanded_size(functions[key].node, functions, sizes, depth + 1)
            total += sizes.get(key, 1)
    return total


def _expanded_names(
    nodes: Iterable[NodeProto], functions: dict[_Key, FunctionProto], scope: str
) -> Iterator[str]:
    for node in nodes:
        name = f"{scope}{node.name or node.op_type}" if scope else node.name
        if _key(node) in functions:
            body = functions[_key(node)].node
            yield from _expanded_names(body, functions, f"{name or node.op_type}/")
        else:
            yield name
