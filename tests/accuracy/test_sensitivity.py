"""Each pair's estimated loss, against onnxruntime's run of a model that has only that pair."""

import numpy as np
import pytest

import trtregions
from tests.graphs import Net
from tests.runtime import outputs, samples
from trtregions.accuracy.sensitivity import sample_batches

SCALES = (0.04, 0.3, 0.1)


def network(quantized):
    net = Net(np.float32)
    x = net.input(1, 32, 12, 12)
    for index, scale in enumerate(SCALES):
        read = net.qdq(x, scale, name=f"in{index}") if index in quantized else x
        x = net.op("Add", x, net.silu(net.conv(read)))
    return net.model(net.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]))


def test_the_estimates_are_near_the_loss_of_each_pair_alone():
    data = {"x": samples(network(()), 32)["x"][:, 0]}
    report = trtregions.measure_accuracy(network(range(3)), data)
    estimates = {found.qdq[0]: found.loss for found in report.sensitivity}
    a = np.array(outputs(network(()), data))
    for index in range(3):
        loss = np.square(a - outputs(network([index]), data)).mean() / (2 * a.var())
        assert 0.7 < estimates[f"in{index}_q"] / loss < 1.8


def test_a_tensor_of_zeros_ahead_of_a_norm_is_ranked_first():
    """The gradient is at right angles to that error, since a norm ignores its input's size."""
    net = Net(np.float32)
    x = net.norm(net.matmul(net.qdq(net.input(1, 16, 64), 1000, name="ruinous")))
    model = net.model(net.matmul(net.qdq(x, 0.2)))
    worst = trtregions.measure_accuracy(model, samples(model, 8)).sensitivity[0]
    assert worst.qdq[0] == "ruinous_q" and worst.loss > 0.1


def test_the_drawn_batches_hold_the_rare_fault_and_weigh_it_fairly():
    losses = np.r_[np.full(70, 0.001), 0.5, np.full(129, 0.001)]
    drawn = sample_batches(np.arange(200), losses)
    assert 70 in drawn and len(drawn) <= 16
    estimate = sum(weight * losses[index] for index, weight in drawn.items())
    assert estimate == pytest.approx(losses.mean(), rel=0.15)
