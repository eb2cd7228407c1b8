"""Accuracy on trained models, scored by ../shared/trained/score.py, which shares no code with us.

Usage: benchmark_accuracy.py DIR [restore] [planted] [speed]
DIR is what trained_models.py wrote.
"""

import argparse
import random
import runpy
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from benchmark_data import SHARED, WORK, print_table, require_shared
from benchmark_speed import TOOL, medians
from trained_models import NAMES, PEERS

import trtregions


def scored(reference, model):
    found = runpy.run_path(str(SHARED / "trained/score.py"))["score"](reference, model)
    top1 = f" ({found['top1']:.2f})" if "top1" in found else ""
    return f"{found['cosine']:.4f}{top1}", f"{found['share']:.1%}"


def restore(folder):
    rows = []
    for name in NAMES:
        reference, data = folder / f"{name}.onnx", folder / f"{name}.calib.npz"
        for peer in PEERS:
            model, tuned = folder / f"{name}.{peer}.onnx", WORK / "tuned.onnx"
            start = time.perf_counter()
            trtregions.tune(model, tuned, calib=data, reference=reference, min_accuracy=0.99)
            seconds = f"{time.perf_counter() - start:.0f} s"
            rows.append(
                [name, peer, scored(reference, model)[0], *scored(reference, tuned), seconds]
            )
    print_table(["Model", "From", "Before", "After", "Multiply-adds in 8 bits", "Time"], rows)


def with_ruinous_scale(path, seed):
    """One Q or stored weight gets a scale 50 times too large or too small."""
    model, rng = onnx.load(path), random.Random(seed)
    graph = model.graph
    made = {node.output[0] for node in graph.node if node.op_type == "QuantizeLinear"}
    firsts = [n for n in graph.node if "uantizeLinear" in n.op_type and n.input[0] not in made]
    first = rng.choice(firsts)
    old = next(tensor for tensor in graph.initializer if tensor.name == first.input[1])
    values = onnx.numpy_helper.to_array(old)
    ruined = np.asarray(values * rng.choice([50, 1 / 50]), values.dtype)
    graph.initializer.append(onnx.numpy_helper.from_array(ruined, "ruinous"))
    for node in graph.node:
        if node is first or (first.output[0] in made and node.input[:1] == first.output[:]):
            node.input[1] = "ruinous"
    return model, first.name


def planted(folder):
    """In a sound model, and in the peers', whose own worst pairs compete with the planted one."""
    rows, sound, ruined = [], WORK / "sound.onnx", WORK / "ruined.onnx"
    for name in NAMES:
        data, reference = folder / f"{name}.calib.npz", folder / f"{name}.onnx"
        trtregions.quantize(reference, sound, precision="int8", calib=data)
        peers = [folder / f"{name}.{peer}.onnx" for peer in PEERS]
        for label, starts in (("`quantize`", [sound] * 2), ("the peers", peers)):
            ranks = []
            for seed in range(10):
                model, culprit = with_ruinous_scale(starts[seed % 2], seed)
                found = trtregions.measure_accuracy(model, data, reference).sensitivity
                ranks.append(1 + next(i for i, entry in enumerate(found) if culprit in entry.qdq))
                if ranks[-1] > 1:
                    onnx.save(model, ruined)
                    cosines = [scored(reference, path)[0] for path in (starts[seed % 2], ruined)]
                    print(name, label, culprit, f"rank {ranks[-1]}", *cosines, file=sys.stderr)
            rows.append([name, label, f"{ranks.count(1)} of 10", max(ranks)])
    print_table(["Model", "Quantized by", "Ranked first", "Worst rank"], rows)


def speed(folder):
    reference, rows = folder / "minilm.onnx", []
    session = onnxruntime.InferenceSession(reference)
    for data in (folder / "minilm.calib.npz", folder / "minilm.eval.npz"):
        arrays = dict(np.load(data))
        count, passes = len(arrays["input_ids"]), []
        for _ in range(5):
            start = time.perf_counter()
            for i in range(count):
                session.run(None, {name: array[i : i + 1] for name, array in arrays.items()})
            passes.append(time.perf_counter() - start)
        flags = "--data", data, "--reference", reference
        commands = [[*TOOL, "accuracy", folder / f"minilm.{peer}.onnx", *flags] for peer in PEERS]
        seconds, megabytes = max(medians(commands, 3))
        one = float(np.median(passes))
        cells = f"{one:.2f} s", f"{seconds:.1f} s", f"{seconds / one:.0f}x", f"{megabytes:.0f} MB"
        rows.append([count, *cells])
    print_table(["Samples", "Float pass", "`accuracy`", "Ratio", "Memory"], rows)


PARTS = {"restore": restore, "planted": planted, "speed": speed}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    arguments = parser.parse_args()
    require_shared()
    for part in arguments.parts:
        PARTS[part](arguments.folder)
