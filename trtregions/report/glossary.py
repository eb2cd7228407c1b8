"""Explains the words in a report that are TensorRT's jargon or ours."""

TERMS = {
    "kernel": "One piece of GPU work in the engine. TensorRT calls it a layer.",
    "kgen": "A kernel that Myelin generated for a run of small operators, such as a norm.",
    "correlation": "Myelin's name for a convolution kernel.",
    "gemm": "A matrix multiplication: a MatMul or Gemm, often with its bias and activation.",
    "Myelin": "TensorRT's code generator. The names of its kernels contain myl.",
    "reformat": "A layer that the builder adds to change a tensor's type or memory layout.",
    "copy": "Another kernel that only moves or converts values, as a Transpose or a Cast does.",
    "pointwise": "A kernel of elementwise operators or reductions, with no matrix multiplication.",
    "tactic": "The implementation that the builder picked for a kernel.",
    "Q/DQ": "A QuantizeLinear and DequantizeLinear pair, which asks TensorRT for 8 bits there.",
    "measured": "Timed on a GPU.",
    "estimated": "Computed from the kernel's work and the GPU's specifications. Nothing was timed.",
    "predicted": "Not built. It is what trtregions expects classic TensorRT to build.",
    "rtx-plan": "The kernels that TensorRT-RTX listed when it built the model on the CPU.",
    "region": "Nodes that trtregions expected to share a kernel, judging by the graph alone.",
    "F1": "How well the regions agree with the real kernels, from 0 to 1. It is not speed.",
    "accuracy": "Agreement with the float model, in the worst part of its outputs. 1 means equal.",
    "loss": "The accuracy that a Q/DQ pair costs when nothing else is quantized.",
}

FATES = {
    "kernel": "A kernel names this node.",
    "inferred": "No kernel names this node, but only this kernel can hold it.",
    "folded": "It is computed when the engine is built, or never.",
    "free": "It needs no kernel, as with a Reshape or a Concat that is written in place.",
    "opaque": "It is inside a layer that does not list its kernels.",
    "unbuilt": "The compiler could not build it.",
    "unknown": "The layer info does not show where it runs.",
}
