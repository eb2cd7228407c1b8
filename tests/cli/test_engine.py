import csv
import json

import pytest

import trtregions
from tests import engines
from tests.graphs import AWKWARD_NAMES, resnet
from tests.layers import profile


@pytest.fixture
def files(save):
    layers = engines.layers()
    return save({"Layers": layers}, "l.json"), save(profile(layers, engines.TIMES), "p.json")


def test_measured_time_is_split_by_kind_and_precision(files):
    time = trtregions.inspect_engine(files[0], profile=files[1]).time
    assert (time.basis, time.measured_ms) == ("profile", pytest.approx(0.3))
    kinds = {
        "plugin": 0.1,
        "convolution": 0.09,
        "reformat": 0.045,
        "gemm": 0.04,
        "pooling": 0.015,
        "pointwise": 0.01,
    }
    assert (list(time.by_kind), time.by_kind) == (list(kinds), pytest.approx(kinds))
    assert time.by_precision == pytest.approx(
        {"fp16": 0.115, "int8": 0.09, "fp32": 0.05, "reformat": 0.045}
    )


def test_without_a_profile_nothing_is_called_measured(files, cli):
    result = trtregions.inspect_engine(files[0], gpu="t4")
    assert (result.time.basis, result.time.measured_ms, result.time.gpu) == ("estimate", None, "T4")
    assert {(k.ms, k.compute_share, k.bandwidth_share) for k in result.kernels} == {(None,) * 3}
    assert sum(result.time.by_kind.values()) == pytest.approx(result.time.estimated_ms)
    assert "measured" not in cli("engine", files[0], "--gpu", "t4").stdout


def test_the_share_of_the_peak_needs_a_known_gpu(files):
    unknown, known = (
        trtregions.inspect_engine(files[0], profile=files[1], gpu=g) for g in (None, "a100")
    )
    assert (unknown.kernels[1].compute_share, "assume" in unknown.time.notes[0]) == (None, True)
    operations = 2 * 32 * 32 * 9 * 16 * 16
    assert known.kernels[1].compute_share == pytest.approx(operations / 0.04e-3 / 624e12, rel=0.01)


def test_each_reformat_has_a_reason(files):
    kernels = trtregions.inspect_engine(files[0]).kernels
    assert [kernel.reason for kernel in kernels if kernel.reason] == [
        "Quantizes fp32 linear to int8 NC/32HW32, at the model's input.",
        "Quantizes fp16 NC/32HW32 to int8 NC/32HW32, because conv1 writes float.",
        "Rearranges fp16 NC/32HW32 to fp16 linear, because pool cannot read what conv2 writes.",
        "Copies an input of a Concat, whose writer could not write in place.",
    ]


def test_findings_need_no_graph(files, cli):
    findings = trtregions.inspect_engine(files[0], profile=files[1]).findings
    assert {(f.code, f.cause, f.count) for f in findings} == {
        ("unquantized-residual", "", 1),
        ("attention-not-fused", "fp32", 1),
        ("extra-copy", "concat", 1),
        ("extra-copy", "layout", 1),
    }
    assert findings[0].nodes == ("conv1", "q2", "conv2")
    assert all(0 < finding.gain_ms <= finding.ms for finding in findings)
    cli("engine", files[0], "--fail-on", "warning", code=1)


def test_every_form_of_output(files, cli, tmp_path):
    table = tmp_path / "k.csv"
    run = cli(
        "engine", files[0], "--profile", files[1], "--gpu", "A100", "--csv", table, "--json", "-"
    )
    data = json.loads(run.stdout)
    assert {"schema", "evidence", "kernels", "time", "findings"} <= set(data)
    assert "int8 1x32x16x16 NC/32HW32" in run.stderr and "tactic i8i8" in run.stderr
    rows = list(csv.DictReader(table.read_text().splitlines()))
    frame = trtregions.inspect_engine(files[0], profile=files[1]).to_dataframe()
    assert [float(row["ms"]) for row in rows] == list(frame["ms"]) == engines.TIMES


@pytest.mark.parametrize("name", AWKWARD_NAMES)
def test_names_stay_text(name, save, cli, tmp_path):
    path = save({"Layers": engines.layers(name)}, "l.json")
    text = cli("engine", path, "-v", "--csv", tmp_path / "k.csv").stdout
    assert "\x1b" not in text and name[:1] in text
    cells = [
        cell for row in csv.reader((tmp_path / "k.csv").open(encoding="utf-8")) for cell in row
    ]
    assert not any(cell.startswith("=") for cell in cells)


@pytest.mark.parametrize("flag", ["--csv", "--html", "--json"])
def test_no_output_replaces_the_recording(flag, files, cli):
    assert (
        "is an input"
        in cli("engine", files[0], "--profile", files[1], flag, files[1], code=2).stderr
    )


def test_a_model_is_pointed_the_right_way(save, cli):
    assert "trtregions validate" in cli("engine", save(resnet(), "model.bin"), code=2).stderr


def test_validate_opens_with_the_time_and_marks_predictions(save, cli):
    path = save(resnet())
    text = cli("validate", path, "--backend", "predict", "--gpu", "Orin AGX").stdout
    assert "nothing was built" in text and "estimated for AGX Orin" in text and "F1" not in text
    assert "predicted, estimated gain" in text and "By kind" in text
    assert (
        "needs a real build"
        in cli("validate", path, "--backend", "predict", "--fail-under", 0.5, code=2).stderr
    )
