"""`accuracy --on-engine`, against stand-ins that build with RTX and run in onnxruntime."""

import dataclasses
import json
from contextlib import AbstractContextManager
from types import SimpleNamespace as Fake

import numpy as np
import onnx
import polygraphy.backend.trt
import pytest

import trtregions
from tests.stand_ins import inference
from tests.verify.test_engine_outputs import DATA, chain
from trtregions import BackendError, BuildOptions
from trtregions.engine import gpu as gpu_driver
from trtregions.engine import logs, on_gpu, process
from trtregions.engine.gpu import Device
from trtregions.evidence.sources import engines_for
from trtregions.graph.load import load_graph
from trtregions.graph.parts import with_outputs
from trtregions.verify.marking import marked

pytestmark = pytest.mark.rtx
TWO = {"x": DATA["x"][:2]}


def on_engine(model, options):
    result = trtregions.measure_accuracy(model, TWO, on_engine=True, build=options)
    return result, [finding for finding in result.findings if finding.code == "engine-differs"]


def test_a_sound_engine_is_built_once(trtexec):
    result, found = on_engine(chain(False), BuildOptions(trtexec=trtexec.path))
    assert (found, len(trtexec.calls), result.engine.kernels_kept) == ([], 1, None)
    assert result.accuracy > 0.9999


@pytest.mark.parametrize("place", ["here", "over ssh"])
def test_a_fault_of_fusion_is_found_by_outputs_that_keep_the_kernels(trtexec, request, place):
    host = request.getfixturevalue("host") if place == "over ssh" else None
    trtexec.set(faulty_conv=3)
    result, (found,) = on_engine(chain(False), BuildOptions(trtexec=trtexec.path, host=host))
    assert [name for name in found.nodes if name.startswith("conv")] == ["conv3"]
    assert (result.engine.kernels_kept, result.engine.source) == (1, host or "this machine")


def test_marks_that_change_a_kernel_are_taken_back():
    graph, options = load_graph(chain(False)), BuildOptions(backend="rtx")
    engine = engines_for(graph, options, None).deployed
    inside, leaving = graph.by_name["conv2"].output, graph.by_name["conv3"].input(0)

    def fussy(model):
        # As a compiler would that splits a kernel once its result is an output
        split = with_outputs(model, [inside]) if leaving in model.outputs else model
        return engines_for(split, options, None).deployed

    found = marked(engine, fussy)
    assert found.kernels_kept == 1 and leaving not in found.tensors and len(found.tensors) >= 3


def test_without_a_gpu_it_says_what_to_do():
    with pytest.raises(BackendError, match="--host"):
        on_engine(chain(), BuildOptions())


def test_the_bindings_get_each_batch_and_give_back_the_outputs(monkeypatch):
    class Runner(AbstractContextManager):
        def __init__(self, model):
            self.model = model

        def __exit__(self, *_):
            pass

        def get_input_metadata(self, use_numpy_dtypes):
            return {value.name: Fake(dtype=np.float32) for value in self.model.graph.input}

        def infer(self, feed):
            return inference.run(self.model, [feed])[0]

    def worker(folder, job, files, *_):
        planned = real_ask(folder, dataclasses.replace(job, on_gpu=False), files, *_)
        runtime = Fake(deserialize_cuda_engine=onnx.load)
        on_gpu.run_feeds(Fake(Runtime=lambda _: runtime), None, files["model"], folder)
        layers = logs.find_listings(planned["log"])[0].records
        return {"version": planned["version"], "json": json.dumps({"Layers": layers})}

    real_ask = process._ask
    monkeypatch.setattr(polygraphy.backend.trt, "TrtRunner", Runner)
    monkeypatch.setattr(gpu_driver, "current_gpu", lambda: Device("RTX 4090", 89, 13000))
    monkeypatch.setattr(process, "_ask", worker)
    result, found = on_engine(chain(False), BuildOptions(backend="rtx"))
    assert (found, result.samples) == ([], 2) and result.accuracy > 0.9999
