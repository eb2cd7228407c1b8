"""The GPU-only steps, against doubles. Real layers come from a real RTX build's plan."""

import dataclasses
import importlib.util
import json
import subprocess
import sys
from types import SimpleNamespace as Fake

import ml_dtypes
import numpy as np
import pytest

import trtregions
from tests.graphs import float_cnn
from tests.layers import RTX, kernel_groups
from tests.stand_ins.cuda import Context, Runtime, tensorrt_with
from trtregions import BuildError, BuildOptions, InputError
from trtregions.engine import gpu as gpu_driver
from trtregions.engine import logs, on_gpu, process, timer, worker
from trtregions.engine.builder_flags import builder_flags
from trtregions.engine.gpu import Device
from trtregions.engine.job import Job

ADA = Device("NVIDIA GeForce RTX 4090", 89, 13000)
VERSIONS = {
    "8.6": (Fake(EXPLICIT_BATCH=0), Fake(FP16=0, INT8=1)),
    "10": (Fake(EXPLICIT_BATCH=0, STRONGLY_TYPED=1), Fake(FP16=0, INT8=1, BF16=2)),
    "11": (Fake(STRONGLY_TYPED=0), Fake()),
}
INT8 = {"quantized_types": ["int8"], "usually_fp16": True}
LAYERS = [{"Name": "a"}, {"Name": "b"}]
PLAIN = {"x": ("in", "FLOAT", (2, 3)), "y": ("out", "HALF", (2, 5))}


def release(version):
    creation, builder = VERSIONS[version]
    return Fake(__version__=version, NetworkDefinitionCreationFlag=creation, BuilderFlag=builder)


@pytest.fixture
def cuda(monkeypatch):
    runtime = Runtime()
    monkeypatch.setattr(timer, "cuda_runtime", lambda: runtime)
    monkeypatch.setattr(timer, "WARM_UP_SECONDS", 0.001)
    monkeypatch.setattr(timer, "TIMED_SECONDS", 0.001)
    return runtime


def inspected(context, **asked):
    job = Job("tensorrt", 89, True, **asked)
    return on_gpu.inspect_engine(tensorrt_with(context), job, Fake(errors=["not sm90"]), b"")


@pytest.mark.parametrize(
    ("version", "asked", "network", "flags"),
    [
        ("8.6", INT8, 1, "--fp16 --int8"),
        ("10", INT8, 1, "--fp16 --int8"),
        ("10", INT8 | {"strongly_typed": True}, 3, "--stronglyTyped"),
        ("10", INT8 | {"half_types": ["fp16"]}, 3, "--stronglyTyped"),
        ("10", INT8 | {"quantized_types": ["fp8"]}, 3, "--stronglyTyped"),
        ("10", INT8 | {"best": True}, 1, "--fp16 --bf16 --int8"),
        ("8.6", {"best": True}, 1, "--fp16"),
        ("10", {"int8": True, "fp16": True}, 1, "--fp16"),
        ("10", {"strongly_typed": False, "half_types": ["bf16"]}, 1, "--bf16"),
        ("10", {}, 3, "--stronglyTyped"),
        ("11", INT8, 1, "--stronglyTyped"),
    ],
)
def test_flags_follow_the_release(version, asked, network, flags):
    trt = release(version)
    found = builder_flags(Job("tensorrt", 89, True, **asked), worker.abilities(trt))
    assert (worker.network_flags(trt, found), found) == (network, flags.split())


@pytest.mark.parametrize(
    ("version", "asked"), [("11", {"int8": True}), ("8.6", {"strongly_typed": True})]
)
def test_a_flag_that_the_release_lacks_is_refused(version, asked):
    with pytest.raises(InputError, match=version):
        builder_flags(Job("tensorrt", 89, True, **asked), worker.abilities(release(version)))


def test_int8_with_fp8_is_refused_under_weak_typing():
    job = Job("trtexec", 89, True, fp16=True, quantized_types=["fp8", "int8"])
    with pytest.raises(InputError, match="both INT8 and FP8"):
        builder_flags(job, worker.abilities(release("10")))


@pytest.mark.rtx
def test_the_classic_build_path_through_polygraphy(monkeypatch, tmp_path):
    """RTX stands in for TensorRT 11, whose Python API it shares."""
    (tmp_path / "tensorrt.py").write_text(
        "from tensorrt_rtx import *\n__version__ = '11.0.0'\n"
        "def init_libnvinfer_plugins(logger, namespace): return True\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(gpu_driver, "current_gpu", lambda: ADA)
    real_build = process.run_build

    def without_gpu(staged, job, *rest):
        planned = real_build(staged, dataclasses.replace(job, on_gpu=False), *rest)
        layers = logs.find_listings(planned["log"])[0].records
        return {"version": planned["version"], "json": json.dumps({"Layers": layers})}

    monkeypatch.setattr(process, "run_build", without_gpu)
    options = BuildOptions(shapes={"x": (2, 32, 16, 16)}, timing_cache=tmp_path / "t", cache=False)
    result = trtregions.validate(float_cnn("batch"), options)
    assert (result.evidence.version, result.rules, result.score.f1) == ("11.0.0", "tensorrt", 1)
    with pytest.raises(InputError, match="Cannot load a --plugin"):
        trtregions.validate(float_cnn(), BuildOptions(plugins=[tmp_path / "tensorrt.py"]))


def test_an_engine_that_does_not_load_gives_tensorrts_reason():
    with pytest.raises(BuildError, match="not sm90"):
        inspected(None)


@pytest.mark.rtx
def test_inspector_output_and_times_reach_the_report_and_not_the_cache(monkeypatch, cuda):
    real_build, contexts = process.run_build, []

    def build_on_gpu(staged, job, *rest):
        planned = real_build(staged, dataclasses.replace(job, on_gpu=False, time=False), *rest)
        tensors = {staged.plain("x"): ("in", "HALF", (-1, 32, 16, 16))}
        contexts.append(Context(logs.find_listings(planned["log"])[0].records, tensors, cuda))
        found = on_gpu.inspect_engine(tensorrt_with(contexts[-1]), job, None, b"")
        return {"version": planned["version"], **found}

    monkeypatch.setattr(gpu_driver, "current_gpu", lambda: ADA)
    monkeypatch.setattr(process, "run_build", build_on_gpu)
    options = dataclasses.replace(RTX, time=True, shapes={"x": (2, 32, 16, 16)})
    result, _ = (trtregions.validate(float_cnn("batch"), options) for _ in range(2))
    assert [list(context.shapes.values()) for context in contexts] == [[[2, 32, 16, 16]]] * 2
    assert result.evidence.source == "inspector"
    assert result.latency.median == 0.25 * len(contexts[0].layers)
    assert kernel_groups(result)[0] == ["conv1", "relu1"]
    assert {kernel.ms for kernel in result.kernels} == {0.25}


def test_a_built_engine_goes_through_the_bindings(monkeypatch, tmp_path, save):
    """The whole child process runs, on a module that poses as TensorRT."""
    (tmp_path / "tensorrt.py").write_text(
        "from tests.stand_ins.cuda import *\nfrom trtregions.engine import timer\n"
        "runtime, timer.TIMED_SECONDS = Runtime(), 0\ntimer.cuda_runtime = lambda: runtime\n"
        "tensors = {'x': ('in', 'FLOAT', (-1, 3))}\n"
        f"globals().update(vars(tensorrt_with(Context({LAYERS}, tensors, runtime))))\n"
        "class ILogger: Severity = Fake(ERROR=1, WARNING=2)\n"
        "Builder = init_libnvinfer_plugins = lambda *_: True\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(gpu_driver, "current_gpu", lambda: ADA)
    engine = save(b"ftrt\0", "any name")
    result = trtregions.inspect_engine(engine)
    assert (result.evidence.source, result.latency.median) == ("inspector", 0.5)
    assert [(kernel.name, kernel.ms) for kernel in result.kernels] == [("a", 0.25), ("b", 0.25)]
    with pytest.raises(InputError, match="not built for x"):
        trtregions.inspect_engine(engine, build=BuildOptions(shapes={"x": (5000, 3)}))


def test_latency_is_that_of_a_graph_with_two_runs_in_flight(cuda):
    result = inspected(Context(LAYERS, PLAIN, cuda), time=True)
    assert result["latency"][:3] == [0.5] * 3 and result["latency"][3] >= timer.LEAST_RUNS
    assert (cuda.most_in_flight, cuda.live, result["notes"]) == (2, set(), [])


def test_an_engine_that_cannot_be_captured_is_timed_with_a_note(cuda):
    context = Context(LAYERS, PLAIN | {"y": ("out", "INT64", (2, -1))}, cuda, capturable=False)
    result = inspected(context, time=True)
    assert result["latency"][0] == 1.5 and "launches" in result["notes"][0]
    assert len(cuda.memory[context.addresses["y"]]) == context.get_max_output_size("y")


@pytest.mark.parametrize(
    ("kind", "size", "dtype"),
    [
        ("FLOAT", 256, np.float32),
        ("BF16", 128, ml_dtypes.bfloat16),
        ("FP8", 64, ml_dtypes.float8_e4m3fn),
        ("FP4", 32, np.uint8),
        ("INT4", 32, np.uint8),
        ("INT64", 512, np.int64),
    ],
)
def test_inputs_of_every_type_get_finite_values(cuda, kind, size, dtype):
    context = Context(LAYERS, {"x": ("in", kind, (-1, 16))}, cuda)
    inspected(context, time=True)
    content = cuda.memory[context.addresses["x"]]
    values = np.frombuffer(content, dtype).astype(np.float64)
    assert len(content) == size and np.isfinite(values).all() and values.any() == (kind != "INT64")


@pytest.mark.parametrize("time", [False, True])
def test_the_values_of_a_shape_input_live_until_the_inspector_reads_them(cuda, time):
    context = Context(LAYERS, PLAIN | {"size": ("shape", "INT64", (2,))}, cuda)
    inspected(context, time=time, ranges={"size": [[1, 1], [7, 9], [9, 9]]})
    assert context.values_seen == {"size": [7, 9]}


def test_dynamic_plugins_go_to_the_registry():
    trt = tensorrt_with(Context(LAYERS, PLAIN))
    on_gpu.inspect_engine(trt, Job("tensorrt", 89, True, dynamic_plugins=["a.so"]), None, b"")
    assert trt.libraries == ["a.so"]


def test_the_gpu_extra_alone_has_every_function_that_the_timer_calls(cuda):
    if not importlib.util.find_spec("nvidia") or not importlib.util.find_spec(
        "nvidia.cuda_runtime"
    ):
        pytest.skip("the gpu extra is not installed")
    for capturable in (True, False):
        inspected(Context(LAYERS, PLAIN, cuda, capturable), time=True)
    without_a_toolkit = (
        "import sys; from polygraphy.cuda import cuda; from trtregions.engine import timer\n"
        "wheels = [f for f in cuda._find_cuda_lib_dirs() if 'site-packages' in f]\n"
        "cuda._find_cuda_lib_dirs = lambda: wheels\nlibrary = timer.cuda_runtime()\n"
        "[getattr(library, name) for name in sys.argv[1:]]; print(library._name)"
    )
    command = [sys.executable, "-c", without_a_toolkit, *set(cuda.calls)]
    assert "cuda_runtime" in subprocess.check_output(command, text=True)


def test_the_profiler_takes_medians_and_keeps_repeated_names_apart():
    context, runs = Fake(), iter(range(on_gpu.PROFILED_RUNS))

    def enqueue():
        outlier = 100 * (next(runs) == 0)
        for name, ms in (("a", 1.0), ("b", 2.0), ("a", 3.0)):
            context.profiler.report_layer_time(name, ms + outlier)

    times = on_gpu.profile_layers(Fake(IProfiler=type("IProfiler", (), {})), context, enqueue)
    assert times == [("a", 1.0), ("b", 2.0), ("a", 3.0)]
