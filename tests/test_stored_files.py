"""Files that the first release (fc9725d) wrote, for the model beside them."""

import json
import shutil
from pathlib import Path

import pytest

import trtregions
from tests.layers import causes
from trtregions.evidence import build as evidence

STORED = Path(__file__).with_name("stored")


def test_saved_layer_info_still_opens():
    result = trtregions.validate(
        STORED / "model.onnx", trtregions.Recording(STORED / "layers.json")
    )
    assert (result.evidence.recorded_from, result.deployment.compiler) == ("rtx-plan", "rtx")
    assert ("wasted-qdq", "weight-missing") in causes(result)


@pytest.mark.rtx
def test_tuner_state_still_resumes_without_a_build(tmp_path, monkeypatch):
    state = Path(shutil.copy(STORED / "tuned.onnx.tune-state.json", tmp_path))
    builds = json.loads(state.read_text())["builds"]
    version = next(iter(builds.values()))["evidence"]["version"]
    monkeypatch.setattr("trtregions.engine.installed._version", lambda _: version)
    monkeypatch.setattr("trtregions.engine.gpu.current_gpu", lambda: None)
    monkeypatch.setattr(evidence, "build", lambda *_: pytest.fail("the state was not used"))
    options = trtregions.BuildOptions(sm=89)
    result = trtregions.tune(STORED / "model.onnx", tmp_path / "tuned.onnx", options)
    assert ([edit.kind for edit in result.edits], result.builds) == (
        ["quantize-weight"],
        len(builds),
    )
