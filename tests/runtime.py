"""Runs models under onnxruntime, after the ONNX checker."""

import numpy as np
import onnx
import onnxruntime


def samples(model, count=1):
    rng = np.random.default_rng(1)
    data = {}
    for value in model.graph.input:
        kind = value.type.tensor_type
        shape = [count, *(dim.dim_value or 1 for dim in kind.shape.dim)]
        data[value.name] = rng.normal(size=shape).astype(
            onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        )
    return data


def run(source):
    onnx.checker.check_model(source, full_check=True)
    model = source if isinstance(source, onnx.ModelProto) else onnx.load(source)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {name: np.asarray(array[0]) for name, array in samples(model).items()})


def cosine(a, b):
    a, b = (np.ravel(x).astype(np.float64) for x in (a, b))
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def outputs(model, data):
    """The first output for each sample of `data`, with Q/DQ run as written."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    rows = range(len(data["x"]))
    return [session.run(None, {n: a[i : i + 1] for n, a in data.items()})[0] for i in rows]
