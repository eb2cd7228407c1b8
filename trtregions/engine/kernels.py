"""Picks out the layers that run on the GPU, and finds their precisions. No graph is needed."""

from collections.abc import Iterable
from typing import NamedTuple

from trtregions.engine.layers import EngineInfo, Layer
from trtregions.graph import dtypes


class Kernel(NamedTuple):
    """A layer that runs on the GPU, with its precision and the ids of its ONNX nodes."""

    id: int
    layer: Layer
    precision: str | None
    nodes: tuple[int, ...] = ()  # those whose home it is; attribution adds them
    mentions: tuple[int, ...] = ()  # all that it names
    runs: float = 1  # in one inference: a loop's trips, or a half in a branch

    @property
    def computed_elsewhere(self) -> list[int]:
        """The nodes that this kernel names, but that another kernel computes."""
        return sorted(set(self.mentions) - set(self.nodes))

    @property
    def bytes(self) -> int | None:
        """The bytes of activations read and written, without constants; None if one is unknown."""
        sizes = [tensor.bytes for tensor in (*self.layer.inputs, *self.layer.outputs)]
        return sum(filter(None, sizes)) if self.layer.type and None not in sizes else None

    @property
    def writes(self) -> str | None:
        """The data type of the first output."""
        return self.layer.outputs[0].dtype if self.layer.outputs else None


def kernels_of(engine: EngineInfo) -> list[Kernel]:
    """Return an engine's kernels in order, without their nodes."""
    layers = (layer for layer in engine.layers if layer.is_kernel)
    return [Kernel(i, layer, kernel_precision(layer, False)) for i, layer in enumerate(layers)]


def readers_of(kernels: Iterable[Kernel]) -> dict[str, list[Kernel]]:
    """Return the kernels that read each tensor, by the tensor's name."""
    readers: dict[str, list[Kernel]] = {}
    for kernel in kernels:
        for name in dict.fromkeys(tensor.name for tensor in kernel.layer.inputs):
            readers.setdefault(name, []).append(kernel)
    return readers


def kernel_precision(layer: Layer, has_conv_matmul: bool) -> str | None:
    """Return the type that a kernel computes in.

    No layer states it, so it comes from the operands.
    """
    operands = [t for t in (*layer.inputs, *layer.constants) if t.dtype]
    numbers = [t for t in operands if t.dtype in dtypes.FLOAT | dtypes.LOW_PRECISION]
    floats = [t for t in (*numbers, *layer.outputs) if t.dtype in dtypes.FLOAT]
    widest_float = max(floats, key=lambda tensor: tensor.size).dtype if floats else None
    if layer.multiplies or has_conv_matmul:
        narrow = [t.dtype for t in numbers if t.dtype in dtypes.LOW_PRECISION]
        if not layer.is_myelin:  # A classic layer lists its data first, and no weights.
            is_narrow = bool(numbers) and numbers[0].dtype in dtypes.LOW_PRECISION
            weights = layer.weights.dtype if layer.weights else None
            if is_narrow and weights not in dtypes.FLOAT:
                return numbers[0].dtype
            return numbers[0].dtype if numbers and not is_narrow else weights
        # A Cast ahead of the multiplication means that the kernel dequantizes first.
        prologue = layer.stems.partition("Fc")[0].partition("Cor")[0]
        is_listed = len(numbers) > 1  # TensorRT 10.16 leaves the weights out.
        if len(narrow) > is_listed and layer.multiplies and "Cas" not in prologue:
            return "fp4" if "fp4" in narrow else narrow[0]
        return widest_float
    activations = [t for t in layer.inputs if t in numbers] or list(layer.inputs or layer.outputs)
    if not activations:
        return None
    largest = max(activations, key=lambda tensor: tensor.size).dtype
    if largest not in dtypes.FLOAT and widest_float and "Cas" in layer.stems:
        return widest_float
    return largest
