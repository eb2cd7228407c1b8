"""Times whole processes side by side. Linux or macOS; run it on an idle machine.

Usage: benchmark_speed.py [--runs N] [--peer-python PYTHON]
Model-Optimizer's inspector is timed too where that Python has nvidia-modelopt.
"""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmark_data import WORK, print_table, require_shared, zoo_model

TOOL = [sys.executable, "-m", "trtregions"]
BARE_LOAD = "import onnx, sys; onnx.load(sys.argv[1], load_external_data=False)"
BARE_BUILD = """
import sys, tensorrt_rtx as trt
logger = trt.Logger(trt.Logger.ERROR)
builder = trt.Builder(logger)
network = builder.create_network(0)
parser = trt.OnnxParser(network, logger)
assert parser.parse_from_file(sys.argv[1])
config = builder.create_builder_config()
config.num_compute_capabilities = 1
config.set_compute_capability(trt.ComputeCapability.SM89, 0)
assert builder.build_serialized_network(network, config) is not None
"""
# A child inherits its parent's peak memory, so a small process starts the one to be measured.
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - start, used.ru_maxrss, used.ru_utime + used.ru_stime)
"""


def usage(command):
    """Seconds, the peak megabytes of its largest process, and CPU seconds."""
    seconds, peak, cpu = subprocess.check_output([sys.executable, "-c", LAUNCHER, *command]).split()
    return float(seconds), int(peak) / (1e6 if sys.platform == "darwin" else 1e3), float(cpu)


def run(command):
    """Seconds and peak megabytes."""
    return usage(command)[:2]


def medians(commands, runs):
    """The commands take turns, so that a slow moment hits them all."""
    samples = [[run(command) for command in commands] for _ in range(runs)]
    return [
        tuple(map(statistics.median, zip(*column, strict=True)))
        for column in zip(*samples, strict=True)
    ]


def ratio_rows(baseline, cases, runs):
    (base, _), *found = medians([baseline[1], *(command for _, command, _ in cases)], runs)
    yield [baseline[0], f"{base:.2f} s", "", ""]
    for (label, _, target), (seconds, _) in zip(cases, found, strict=True):
        yield [label, f"{seconds:.2f} s", f"{seconds / base:.2f}x", target]


def swin(runs, peer):
    model = zoo_model("swin_tiny")
    inspect, validate = (
        [*TOOL, "inspect", model],
        [*TOOL, "validate", model, "--backend", "rtx", "--sm", "89"],
    )
    load = "bare `onnx.load`, no weights", [sys.executable, "-c", BARE_LOAD, model]
    targets = {"structural": "2x", "fusion": "1.4x"}
    searches = [(f"`inspect`, {s}", [*inspect, "--search", s], t) for s, t in targets.items()]
    rows = list(ratio_rows(load, searches, 20 * runs))
    peer_command = [peer, "-m", "modelopt.onnx.quantization.autotune.region_inspect", "-m", model]
    if subprocess.run(peer_command, capture_output=True).returncode == 0:
        rows += list(ratio_rows(load, [("Model-Optimizer's inspector", peer_command, "")], runs))[
            1:
        ]
    run(validate)
    builds = [
        ("`validate --no-cache`", [*validate, "--no-cache"], "1.3x"),
        ("`validate`, cached", validate, "0.45x"),
    ]
    rows += ratio_rows(
        ("bare TensorRT-RTX build", [sys.executable, "-c", BARE_BUILD, model]), builds, runs
    )
    print_table(["swin_tiny", "Time", "Ratio", "Target"], rows)


def scaling(runs):
    import synthetic

    rows = []
    for kind in synthetic.KINDS:
        paths = [synthetic.write(kind, count, WORK) for count in (10_000, 100_000)]
        for search in ("structural", "fusion"):
            commands = [
                [*TOOL, "validate", p, "--layer-info", p.with_suffix(".json"), "--search", search]
                for p in paths
            ]
            small, large = medians(commands, min(runs, 3))
            cells = [f"{s:.1f} s, {mb:.0f} MB" for s, mb in (small, large)]
            ratios = [f"{b / a:.1f}x" for a, b in zip(small, large, strict=True)]
            rows.append([kind.__name__.replace("_", " "), search, *cells, *ratios])
    print_table(["Graph", "Search", "10,000 nodes", "100,000 nodes", "Time", "Memory"], rows)

    large = synthetic.write_four_gigabytes(WORK)
    commands = [["inspect"], ["qdq"], ["validate", "--layer-info", large.with_suffix(".json")]]
    rows = [[f"`{' '.join(c[:2])}`", f"{run([*TOOL, *c, large])[1]:.0f} MB"] for c in commands]
    print_table(["4 GiB of external weights", "Peak memory"], rows)


def help_imports():
    started = time.perf_counter()
    trace = subprocess.run(
        [sys.executable, "-X", "importtime", *TOOL[1:], "--help"], capture_output=True, text=True
    )
    seconds = time.perf_counter() - started
    modules = {line.rpartition("|")[2].strip() for line in trace.stderr.splitlines()}
    heavy = sorted(modules & {"onnx", "numpy", "tensorrt", "tensorrt_rtx", "polygraphy"})
    print(f"--help: {seconds:.2f} s; heavy imports: {', '.join(heavy) or 'none'}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--peer-python", default=sys.executable)
    arguments = parser.parse_args()
    require_shared()
    # As in an installed package, and in the libraries that the bare processes import.
    compileall.compile_dir(Path(__file__).resolve().parents[1] / "trtregions", quiet=1)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRTREGIONS_CACHE_DIR"] = cache
        swin(arguments.runs, arguments.peer_python)
    scaling(arguments.runs)
    help_imports()
