"""Finds out whether onnxruntime can compute on a GPU, and as exactly as on the CPU."""

import contextlib
import functools
import io
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper

_NAME = "CUDAExecutionProvider"
# TF32 keeps 10 bits of each operand, which would hide what FP16 loses.
_SETTINGS = {
    "use_tf32": "0",
    "cudnn_conv_algo_search": "HEURISTIC",
    "arena_extend_strategy": "kSameAsRequested",
}
PROVIDERS = ((_NAME, _SETTINGS), "CPUExecutionProvider")
_MOST_ERROR = 2e-5  # of a product's spread; TF32 errs ten times as much


def is_offered() -> bool:
    """Tell whether the installed onnxruntime has a CUDA provider at all."""
    import onnxruntime

    return _NAME in onnxruntime.get_available_providers()


@functools.cache
def obstacle() -> str | None:
    """Return why the CUDA provider cannot be used, or None once it has multiplied rightly."""
    import onnxruntime

    if not is_offered():
        return "this onnxruntime has no CUDA provider. Install onnxruntime-gpu in its place"
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    values = np.random.default_rng(0).normal(size=(256, 256)).astype(np.float32)
    try:
        # It prints what it cannot load, and standard output may be the user's JSON.
        with contextlib.redirect_stdout(io.StringIO()):
            getattr(onnxruntime, "preload_dlls", bool)()  # from 1.21, for CUDA's wheels
            session = onnxruntime.InferenceSession(_squaring(), options, PROVIDERS)
            result = session.run(None, {"x": values})[0]
        is_started = _NAME in session.get_providers()
    except Exception:  # onnxruntime's errors have no common base class.
        is_started = False
    if not is_started:
        return "onnxruntime's CUDA provider does not start. Check the driver, CUDA and cuDNN"
    exact = values.astype(np.float64) @ values
    is_exact = np.std(result - exact) < _MOST_ERROR * np.std(exact)
    return None if is_exact else "onnxruntime's CUDA provider computes less exactly than FP32"


def uploaded(values: Any) -> Any:
    """Return an array as a value in the GPU's memory, which a session takes as an input."""
    import onnxruntime

    return onnxruntime.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(values), "cuda", 0)


def _squaring() -> bytes:
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "x"], ["y"])], "check", [x], [y])
    model = ModelProto(ir_version=8, graph=graph, opset_import=[helper.make_opsetid("", 17)])
    return model.SerializeToString()
