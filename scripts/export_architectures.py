"""Exports the model families of families.py, for benchmark_fusion.py.

Usage: export_architectures.py OUTDIR [NAME ...]   (needs torch, timm, transformers and diffusers)

A family goes through both of PyTorch's exporters, one in FP32 and one in FP16.
"""

import argparse
import zlib
from pathlib import Path

import torch
from families import SET_ASIDE, STUDIED


def traces_in_half(name, model):
    """Tracing runs the model, and large FP16 convolutions take a CPU many minutes."""
    filters = sum(p.numel() for p in model.parameters() if p.ndim > 2)
    return zlib.crc32(name.encode()) % 2 == 0 and filters < 10_000_000


def export(path, name, make, dynamo):
    torch.manual_seed(0)
    model, inputs = make()
    with torch.no_grad():
        # Fresh biases are 0 and fresh gains 1, which exporters and compilers would drop.
        for parameter in model.eval().parameters():
            parameter.add_(0.01 * torch.randn_like(parameter))
    if traces_in_half(name, model) != dynamo:
        model, inputs = model.half(), [x.half() if x.is_floating_point() else x for x in inputs]
    torch.onnx.export(model, tuple(inputs), path, dynamo=dynamo, opset_version=18, verbose=False)


def jobs():
    for group, families in (("studied", STUDIED), ("set-aside", SET_ASIDE)):
        for name, make in families.items():
            yield from ((group, name, make, dynamo) for dynamo in (False, True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    given = parser.parse_args()
    for group, name, make, dynamo in jobs():
        path = Path(given.folder, group, f"{name}.{'dynamo' if dynamo else 'traced'}.onnx")
        path.parent.mkdir(parents=True, exist_ok=True)
        if name in (given.names or [name]) and not path.exists():
            try:
                export(str(path), name, make, dynamo)
                print(path, flush=True)
            except Exception as error:  # Each exporter fails on some families.
                print(f"{path} failed: {str(error).strip().splitlines()[0][:200]}", flush=True)
