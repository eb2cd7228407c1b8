"""Decoders that are given token ids alone."""

import numpy as np
import onnx
import onnxruntime
import pytest

import trtregions
from tests.decoders import HEADS, SIZE, decoder, token_ids
from trtregions import BuildOptions, InputError

L4 = BuildOptions(backend="predict", gpu="l4")


def recorded_feeds(model, data, tmp_path, build=L4):
    """Quantize, and return the result with the inputs and float outputs that were judged."""
    seen = []

    def metric(expected, actual, inputs):
        seen.append((inputs, expected))
        return 1.0

    options = {"calib": data, "metric": metric, "min_accuracy": 0.5}
    return trtregions.quantize(model, tmp_path / "out.onnx", build, **options), seen


@pytest.mark.parametrize("lengths", [{}, {"new": 1}])
def test_each_step_gives_what_the_model_without_a_cache_gives(lengths, tmp_path):
    data = token_ids(4, 9)
    plain = onnxruntime.InferenceSession(decoder(False).SerializeToString())
    whole = [plain.run(None, {"ids": row[None]})[0] for row in data["ids"]]
    _, seen = recorded_feeds(decoder(**lengths), data, tmp_path)
    spans = set()
    for inputs, expected in seen:
        start = inputs["past_k"].shape[2]
        spans.add(span := (start, start + inputs["ids"].shape[1]))
        logits = expected["head_out"]
        assert any(np.allclose(logits, each[:, slice(*span)], atol=1e-4) for each in whole)
    assert spans == {(6, 7) if lengths else (0, 7), (7, 8), (8, 9)}


def test_the_task_is_tokens_and_the_profile_covers_prompts_and_steps(tmp_path):
    result = trtregions.quantize(
        decoder(), tmp_path / "out.onnx", L4, precision="int8", calib=token_ids()
    )
    assert result.task.kind == "tokens" and result.task.kl <= result.task.kl_high
    assert f"--minShapes=ids:1x1,past_k:1x{HEADS}x0x{SIZE}" in result.ship.command
    assert not result.fp32_nodes or {g.cause for g in result.fp32_nodes} == {"mask"}


def test_a_single_query_gets_no_8_bit_attention(tmp_path):
    model = decoder(past=127, new=1)
    result = trtregions.quantize(
        model, tmp_path / "out.onnx", L4, precision="int8", calib=token_ids(4, 6)
    )
    assert {g.cause: g.nodes for g in result.float_layers} == {"single-query": ("qk", "pv")}


def test_accuracy_fills_the_cache_too(tmp_path):
    out = tmp_path / "out.onnx"
    trtregions.quantize(decoder(), out, L4, calib=token_ids(), precision="int4", min_accuracy=0.9)
    result = trtregions.measure_accuracy(out, token_ids(seed=1), reference=decoder())
    assert 0.9 < result.accuracy < 1 and result.task.kind == "tokens"
    assert onnx.load(out).graph.input == decoder().graph.input


def test_ids_that_are_no_whole_numbers_are_refused(tmp_path):
    with pytest.raises(InputError, match="whole token ids"):
        trtregions.quantize(
            decoder(), tmp_path / "o.onnx", L4, precision="int8", calib={"ids": np.ones((4, 9)) / 2}
        )
