"""Writes the worked example's files: MiniLM, sentences, and another tool's INT8 version.

Usage: make_example.py DIR      (needs `pip install transformers`)
The model is Xenova's export of sentence-transformers/all-MiniLM-L6-v2 (Apache 2.0).
"""

import argparse
import random
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import CalibrationDataReader, quantize_static
from transformers import AutoTokenizer

REPOSITORY, LENGTH, COUNT = "Xenova/all-MiniLM-L6-v2", 128, 64


def tokenized(texts):
    tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)
    sizes = {"padding": "max_length", "truncation": True, "max_length": LENGTH}
    return dict(tokenizer(texts, return_tensors="np", return_token_type_ids=True, **sizes))


class Batches(CalibrationDataReader):
    def __init__(self, data):
        self.batches = ({name: a[i : i + 1] for name, a in data.items()} for i in range(COUNT))

    def get_next(self):
        return next(self.batches, None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(exist_ok=True)
    shutil.copyfile(hf_hub_download(REPOSITORY, "onnx/model.onnx"), folder / "float.onnx")
    # Python's language reference is English text that every installation has.
    paragraphs = sorted({p for text in topics.values() for p in text.split("\n\n") if len(p) > 200})
    data = tokenized(random.Random(0).sample(paragraphs, COUNT))
    np.savez(folder / "data.npz", **data)
    quantize_static(
        folder / "float.onnx",
        folder / "other.onnx",
        Batches(data),
        op_types_to_quantize=["MatMul"],
        per_channel=True,
        extra_options={"ActivationSymmetric": True},
    )
