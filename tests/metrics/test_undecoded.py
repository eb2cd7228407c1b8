"""Detectors whose boxes are not decoded. Each sample has two objects, at known cells."""

import numpy as np
import pytest
from scipy.special import expit

from tests.graphs import Net
from trtregions import measure_accuracy

COUNT = 6


def passing(arrays, change, image=None, sigmoid=None):
    net, outputs = Net(np.float32), []
    if image:
        net.input(1, *image, name="image")
    for name, array in arrays.items():
        x = net.op("Add", net.input(1, *array.shape[1:], name=name), net.const(change.get(name, 0)))
        outputs.append(net.op("Sigmoid", x) if name == sigmoid else x)
    return net.model(*outputs)


def measured(arrays, change, image=None, sigmoid=None):
    data = arrays | ({"image": np.zeros((COUNT, *image))} if image else {})
    model, reference = (passing(arrays, each, image, sigmoid) for each in (change, {}))
    return measure_accuracy(model, data, reference)


def grid_rows(height, width):
    """Two neighbours on the finest grid find the first object, and the coarsest the second."""
    rng = np.random.default_rng(0)
    cells = sum((height // step) * (width // step) for step in (8, 16, 32))
    y = rng.normal(size=(COUNT, cells, 8))
    y[..., 4:] = expit(y[..., 4:] - [8, 0, 0, 0])
    y[:, [2, 3, -1], 4:] = 0.9, 0.9, 0.1, 0.1
    y[:, [2, 3, -1], :4] = [0.8, 0.5, 1, 1], [-0.2, 0.5, 1, 1], [0.5, 0.5, 0, 0]
    return {"y": y}


@pytest.mark.parametrize("image", [(3, 64, 96), (128, 64, 3)], ids=["nchw", "nhwc"])
def test_a_grid_of_rows_is_decoded(image):
    arrays = grid_rows(*(size for size in image if size > 3))
    change = np.zeros(arrays["y"].shape[1:])
    change[4:-1, :4] = 3
    result = measured(arrays, {"y": change}, image)
    assert (result.task.kind, result.task.count, result.task.agreement) == ("detections", 12, 1)
    assert result.accuracy == 1 and "only where the float model finds" in result.notes[0]
    change[-1, 2] = 1  # The box becomes e times as wide.
    result = measured(arrays, {"y": change}, image)
    assert result.task.agreement == 0.5 and result.accuracy < 0.95


def centre_maps(layout="nchw"):
    rng = np.random.default_rng(0)
    heat = rng.normal(-7, 0.5, (COUNT, 2, 20, 24))
    heat[:, 0, 4:7, 4:7], heat[:, 0, 5, 5], heat[:, 1, 15, 12] = 0, 2, 1
    sizes, offsets = (
        rng.normal(0.5, 0.1, (COUNT, 2, 20, 24)),
        rng.normal(0, 0.1, (COUNT, 2, 20, 24)),
    )
    maps = {"a": offsets, "heat": heat, "b": sizes, "c": rng.normal(size=(COUNT, 10, 20, 24))}
    return {name: np.moveaxis(a, 1, 3) if layout == "nhwc" else a for name, a in maps.items()}


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("sigmoid", ["heat", None])
def test_a_heat_map_has_an_object_at_each_peak(layout, sigmoid):
    def at(*cell):
        change = np.zeros((20, 24))
        change[cell] = 1
        return change[..., None] if layout == "nhwc" else change

    elsewhere = dict.fromkeys("abc", at(np.s_[17:]))
    result = measured(centre_maps(layout), elsewhere, sigmoid=sigmoid)
    assert (result.task.kind, result.task.count, result.task.agreement) == ("detections", 12, 1)
    assert result.accuracy == 1
    assert measured(centre_maps(layout), {"b": at(5, 5)}, sigmoid=sigmoid).task.agreement == 0.5
    moved = measured(centre_maps(layout), {"c": at(15, 12)}, sigmoid=sigmoid)
    # One of the ten cells that score is off by 1, in values with a variance of 1.
    assert (moved.task.agreement, moved.accuracy) == (1, pytest.approx(1 - 0.1 / 2, abs=0.01))


def test_a_mask_beside_a_flow_field_is_no_detector():
    maps = centre_maps()
    maps["heat"][:, 0, :14, :14] = 6
    result = measured(maps, {"a": np.arange(24) > 20}, sigmoid="heat")
    assert result.task.kind == "masks" and result.accuracy < 0.5
