"""Works out which kernel reads which, by the names of their tensors."""

from collections.abc import Sequence

from trtregions.engine.kernels import Kernel
from trtregions.engine.layers import EngineInfo


class Wiring:
    """The kernels that each kernel reads from (`sources`) and that read it (`sinks`), by its id.

    Buffers are reused, so a tensor's writer is the last layer before to write that name.
    """

    def __init__(self, engine: EngineInfo, kernels: Sequence[Kernel]) -> None:
        self.sources: dict[int, list[Kernel]] = {}
        self.sinks: dict[int, list[Kernel]] = {kernel.id: [] for kernel in kernels}
        last: dict[str, list[Kernel]] = {}
        remaining = iter(kernels)
        for layer in engine.layers:
            found = {k.id: k for tensor in layer.inputs for k in last.get(tensor.name, ())}
            writers = list(found.values())  # A NoOp only renames what they wrote.
            if layer.is_kernel:
                kernel = next(remaining)
                self.sources[kernel.id], writers = writers, [kernel]
                for source in found:
                    self.sinks[source].append(kernel)
            last.update((tensor.name, writers) for tensor in layer.outputs)

    def reads_an_input(self, kernel: Kernel) -> bool:
        """Tell whether a kernel is known to read an input of the model.

        Generated kernels rename their tensors, so among them only the first is sure to.
        """
        is_named = bool(kernel.layer.inputs) and not kernel.layer.is_myelin
        return kernel.id == 0 or (is_named and not self.sources[kernel.id])

    def writes_an_output(self, kernel: Kernel) -> bool:
        """Tell whether a kernel is known to write an output of the model."""
        layer = kernel.layer
        is_named = bool(layer.outputs) and layer.name.startswith("Reformatting CopyNode for Output")
        return kernel.id == len(self.sinks) - 1 or (is_named and not self.sinks[kernel.id])
