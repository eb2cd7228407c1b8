"""Finds convolutions whose channels do not fill the groups that Tensor Cores work on."""

from collections.abc import Iterator

from trtregions.cost.savings import Saving
from trtregions.findings.sites import Site
from trtregions.graph import dtypes
from trtregions.match.attribution import Attribution
from trtregions.targets import facts


def misaligned_channels(attribution: Attribution) -> Iterator[Site]:
    """Find the convolutions whose kernels pad their channels."""
    graph = attribution.graph
    for conv in graph.order:
        kernel = attribution.kernel_of(conv) if conv.op == "Conv" else None
        alignment = facts.CHANNEL_GROUPS.get(kernel.precision or "") if kernel else None
        weight = graph.shape(conv.input(1)) if alignment else None
        if not kernel or not alignment or not weight or len(weight) < 3 or None in weight:
            continue
        outputs, per_group = weight[0] or 0, weight[1] or 0
        groups = conv.attrs.get("group", 1)
        read = next((t for t in kernel.layer.inputs if len(t.dims) == len(weight)), None)
        size = (read.bytes or 0) if read else 0
        if groups > 1:
            if (
                kernel.precision in dtypes.LOW_PRECISION
                and read
                and read.dims[1] > groups * per_group
            ):
                yield Site(
                    "misaligned-channels",
                    "padded-groups",
                    f"The grouped convolution {conv.name} reads {read.dims[1]} channels in "
                    f"place of {groups * per_group}: the 8-bit kernel pads every group.",
                    "It has no fast FP8 kernel: quantize it to INT8, or leave it in FP16."
                    if facts.kernels_for(kernel.precision or "").needs_whole_channel_groups
                    else "Time the model with its depthwise convolutions left in FP16.",
                    [conv],
                    savings=[
                        Saving(kernel, bytes=size - size * groups * per_group // read.dims[1])
                    ],
                )
        elif (
            per_group > facts.IMAGE_CHANNELS and per_group % alignment and read and read.dims[1] > 0
        ):
            padded = -(-per_group // alignment) * alignment
            yield Site(
                "misaligned-channels",
                "channels",
                f"{conv.name} maps {per_group} channels to {outputs} in {kernel.precision}, and "
                f"Tensor Cores take them in groups of {alignment}.",
                f"Where you can change the architecture, try {padded} channels, and time both.",
                [conv],
                savings=[Saving(kernel, bytes=size * (padded - per_group) // read.dims[1])],
                severity="note",
            )
