import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.graphs import AWKWARD_NAMES, Net, conv_chain, float_cnn, renamed
from tests.layers import float_cnn_layers, profile
from tests.mistakes import MISTAKES
from tests.runtime import samples

ROOT = Path(__file__).resolve().parents[2]
MOCK = ("--backend", "mock")
WASTEFUL = MISTAKES["no weight pair"][0]
# The released contract. Keys may be added, never removed.
KEYS = {
    "validate": {
        "evidence": "source version target",
        "nodes": "name op fate kernel precision",
        "kernels": "name type nodes precision ms",
        "regions": "id kind parent pattern nodes",
        "score": "precision recall f1 kernels_exact kernels_split coverage",
        "findings": "code severity nodes message fix",
    },
    "inspect": {
        "nodes": "name op",
        "regions": "id kind parent pattern nodes",
        "summary": "coverage",
    },
    "qdq": {"quantized_ops": "Conv", "units": "target dq q redundant", "findings": ""},
    "coverage": {
        "evidence": "source",
        "operators": "op total fused alone no_kernel unknown low_precision",
    },
    "compare": {"evidence": "source", "verdict": "", "signals": "a b"},
    "tune": {
        "evidence": "source",
        "timed": "",
        "builds": "",
        "edits": "kind nodes reason effect",
        "before": "kernels",
        "after": "kernels",
    },
}


@pytest.mark.parametrize("command", KEYS)
def test_standard_output_holds_only_the_json(command, cli, save, tmp_path):
    flags = {"inspect": (), "qdq": (), "tune": (*MOCK, "-o", tmp_path / "t.onnx")}.get(
        command, MOCK
    )
    result = cli(command, save(WASTEFUL), *flags, "--json", "-")
    data = json.loads(result.stdout)
    assert data["schema"] == 1
    for key, inner in KEYS[command].items():
        value = data[key][0] if isinstance(data[key], list) and inner else data[key]
        assert all(name in value for name in inner.split())
    assert ("mock" in result.stderr) == bool(flags)


def test_the_report_leads_with_the_answer_and_fits_a_screen(cli, save):
    lines = cli("validate", save(WASTEFUL), *MOCK, "--search", "structural").stdout.splitlines()
    assert lines[0].startswith("Fix wasted-qdq first: it costs an estimated")
    marks = "Time  ", "conv has Q/DQ but computes in fp16", "Fix: ", "F1"
    found = [next(i for i, line in enumerate(lines) if mark in line) for mark in marks]
    assert found == sorted(found) and found[2] < 16
    assert len(lines) < 40


def test_a_mismatch_names_the_rule_and_what_the_compiler_did(cli, save):
    layers = save({"Layers": ["conv1", "relu1", "conv2 + add1 + relu2", "maxpool1"]}, "l.json")
    text = cli("validate", save(float_cnn()), "--layer-info", layers).stdout
    assert "One kernel by conv-epilogue, but ran as 2 kernels: Conv | Relu" in text


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        (("--fail-under", 0.5), 0),
        (("--fail-under", 0.99, "--search", "structural"), 1),
        (("--fail-on", "error"), 0),
        (("--fail-on", "warning"), 1),
        (("--shape", "x"), 2),
        (("--profile", "p.json"), 2),
        (("--rules", "rtx", "--search", "structural"), 2),
        (("--json", "no/such/folder.json"), 2),
    ],
)
def test_exit_codes(flags, code, cli, save):
    assert bool(cli("validate", save(WASTEFUL), *MOCK, *flags, code=code).stderr) == bool(code)


@pytest.mark.rtx
def test_one_failure_does_not_stop_the_other_models(cli, save):
    rejected = conv_chain(lambda n, x: n.qdq(x, zero=1))
    paths = [
        save(m, f"{i}.onnx") for i, m in enumerate((rejected, b"", float_cnn("n"), conv_chain()))
    ]
    result = cli(
        "validate",
        *paths,
        "--sm",
        "8.9",
        "--shape",
        "x:1x32x16x16",
        "--jobs",
        2,
        "--json",
        "-",
        code=3,
    )
    assert ["score" in report for report in json.loads(result.stdout)] == [False, False, True, True]
    assert "nonzero-zero-point" in result.stderr
    assert "nonzero-zero-point" in cli("qdq", paths[0], "--fail-on", "error", code=1).stdout


def test_inspect_hides_regions_without_anything_to_quantize(cli, save, tmp_path):
    net = Net()
    path = save(net.model(net.conv(net.input(1, 32, 8, 8)), net.op("Erf", net.input(4))))
    brief = cli("inspect", "-m", path, "--json", tmp_path / "i.json").stdout
    assert ("Erf" in brief, "50.0%" in brief) == (False, True)
    assert len(json.loads((tmp_path / "i.json").read_text())["regions"]) == 2
    assert "- erf1 (Erf)" in cli("inspect", path, "--include-all-regions", "--verbose").stdout
    assert "F1 1.000" in cli("validate", path, *MOCK, "--regions", tmp_path / "i.json").stdout
    assert (
        "not nodes of"
        in cli("validate", path, *MOCK, "--regions", save([["nobody"]], "r"), code=2).stderr
    )


def test_names_stay_text_in_the_terminal(cli, save):
    path = save(renamed(float_cnn(), [*AWKWARD_NAMES, "[/x]"].__getitem__))
    regions = save([[name, "[/x]"] for name in AWKWARD_NAMES], "regions.json")
    for text in (
        cli("inspect", path, "-v").stdout,
        cli("validate", path, *MOCK, "--regions", regions, "-v").stdout,
    ):
        assert all(name in text for name in (*AWKWARD_NAMES[:4], "[/x]", "a\\x1b[2J\\nb"))


@pytest.mark.parametrize("target", ["model.onnx", "weights"])
@pytest.mark.parametrize(
    "flags",
    [
        ("validate", "--json"),
        ("validate", "--html"),
        ("coverage", "--csv"),
        ("export", "-o"),
        ("tune", "-o"),
    ],
)
def test_no_output_may_replace_an_input(flags, target, cli, save, tmp_path):
    path = save(conv_chain(), save_as_external_data=True, location="weights")
    before = (tmp_path / target).read_bytes()
    assert "is an input" in cli(flags[0], path, flags[1], tmp_path / target, code=2).stderr
    assert (tmp_path / target).read_bytes() == before


def test_file_flags_write_their_files(cli, save, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(float_cnn())
    save(WASTEFUL, "q.onnx")
    save({"Layers": float_cnn_layers()}, "l.json")
    save(profile(float_cnn_layers(), [1, 2, 3]), "p.json")
    np.savez("data.npz", **samples(WASTEFUL, 2))
    commands = {
        "saved.json": "validate model.onnx --layer-info l.json --profile p.json --save-layer-info",
        "v.html": "validate model.onnx --layer-info saved.json --html",
        "c.html": "compare model.onnx model.onnx --layer-info-a l.json "
        "--layer-info-b saved.json --html",
        "c.csv": "coverage model.onnx --layer-info l.json --csv",
        "g.svg": "draw model.onnx --by kernels --layer-info l.json --around add1 --all-nodes -o",
        "one.onnx": "export model.onnx --search structural --region 1 -o",
        "t.onnx": "tune q.onnx --backend mock --calib data.npz --keep head --min-similarity 0.9 -o",
    }
    for name, command in commands.items():
        cli(*command.split(), name)
        assert Path(name).stat().st_size > 100


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_configuration_gives_defaults_that_flags_overrule(encoding, cli, save, tmp_path):
    text = (
        'backend = "mock"\r\ncalib = "x"\r\n[shape]\r\nx = [2, 32, 16, 16]\r\n'
        '[validate]\r\nsearch = "structural"\r\nfail_under = 0.99\r\njson = "né.json"\r\n'
    )
    arguments = "validate", save(float_cnn("n")), "--config", save(text.encode(encoding), "run.txt")
    cli(*arguments, code=1)
    cli(*arguments, "--search", "fusion")
    assert json.loads((tmp_path / "né.json").read_text())["search"] == "fusion"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fail-undre = 1", "Did you mean fail-under"),
        ("[inspect]\nbackend = 'rtx'", "unknown configuration key backend"),
        ("time = 'yes'", "true or false"),
        ("sm = ", "not valid TOML"),
        ("backend = 'tvm'", "tvm"),
    ],
)
def test_a_bad_configuration_is_explained(text, message, cli, save):
    assert (
        message
        in cli("validate", save(float_cnn()), "--config", save(text, "c.toml"), code=2).stderr
    )


@pytest.mark.parametrize(
    "config", sorted((ROOT / "configs").glob("*.toml")), ids=lambda path: path.name
)
def test_the_example_configurations_work(config, cli, save):
    net = Net()
    model = net.model(net.relu(net.qconv(net.input("batch", 3, 224, 224, name="images"), 3)))
    text = cli("inspect", save(model), "--config", config).stdout
    assert "Regions" in text
    if "time = true" not in config.read_text():
        assert (
            "Score"
            in cli(
                "validate", save(model), "--config", config, *MOCK, "--shape", "images:1x3x224x224"
            ).stdout
        )


def test_help_imports_neither_onnx_nor_tensorrt():
    command = [sys.executable, "-X", "importtime", "-m", "trtregions", "validate", "--help"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--layer-info" in run.stdout
    assert not re.search(r"\|\s+(onnx|numpy|tensorrt|polygraphy)", run.stderr)
