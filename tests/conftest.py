import importlib.util
import json
from pathlib import Path

import hypothesis
import onnx
import pytest
from click.testing import CliRunner

from trtregions.cli import main

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    # One folder for all workers, so that a model is built once in a run.
    folder = tmp_path_factory.getbasetemp()
    shared = folder.parent if folder.name.startswith("popen") else folder
    monkeypatch.setenv("TRTREGIONS_CACHE_DIR", str(shared / "layers"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("rtx") and not importlib.util.find_spec("tensorrt_rtx"):
        pytest.skip("tensorrt-rtx has no wheel for this platform")


@pytest.fixture
def shared():
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "recordings").is_dir():
        pytest.skip("the reference models and recordings in ../shared are absent")
    return folder


@pytest.fixture
def save(tmp_path):
    def save(content, name="model.onnx", **options):
        path = tmp_path / name
        if isinstance(content, onnx.ModelProto):
            onnx.save(content, path, **options)
        elif isinstance(content, bytes):
            path.write_bytes(content)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
        return path

    return save


@pytest.fixture
def cli():
    def run(*arguments, code=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return run
