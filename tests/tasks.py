"""Small models that their users judge by a task, each with its data."""

import numpy as np

from tests.graphs import Net

SIDE = 24


def with_specks(count, shape, value, specks=6, seed=1):
    """Channel 0 is negative, except for `value` at a few places of each sample."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, *shape)).astype(np.float32)
    x[:, 0] = -np.abs(x[:, 0])
    for plane in x[:, 0]:
        plane.flat[rng.choice(plane.size, specks, replace=False)] = value
    return {"x": x}


def segmenter(input_scale=None, ending=None):
    """Class 3 is a few faint pixels, which one INT8 scale for the whole input rounds away."""
    net = Net(np.float32)
    x = net.input(1, 32, SIDE, SIDE)
    x = net.qdq(x, input_scale, name="in") if input_scale else x
    for name, gain in (("faint", 300), ("body", 1)):
        weight = net.rng.normal(0, 0.08, (32, 32, 3, 3))
        weight[0], weight[:, 0] = 0, 0
        weight[0, 0, 1, 1] = gain
        x = net.relu(net.op("Conv", x, net.const(weight), name=name, pads=[1] * 4))
    weight = net.rng.normal(0, 0.05, (4, 32, 1, 1))
    weight[3], weight[:, 0] = 0, 0
    weight[3, 0] = 2
    x = net.op("Conv", x, net.const(weight), net.const([9, -4, -4, 5]), name="head")
    return net.model(net.op(ending, x, axis=1) if ending else x)


def segmenter_data(count=16):
    return with_specks(count, (32, SIDE, SIDE), 0.01)


def selecting_detector(selection):
    """Each of 256 cells has a box, and a score that is high where the input's channel 0 is."""
    net = Net(np.float32, opset=17)
    x = net.input(1, 32, 16, 16)
    for name in "ab":
        x = net.op("Add", x, net.op("Mul", net.conv(x, name=name), net.const(0.1)))
    weight = np.r_[1, net.rng.normal(0, 0.02, 31)].reshape(1, 32, 1, 1)
    scores = net.op("Sigmoid", net.op("Conv", x, net.const(weight), net.const([-4]), name="score"))
    scores = net.op("Reshape", scores, net.ints(1, 1, 256))
    corners = np.mgrid[:16, :16] * 40.0
    boxes = net.op("Add", net.conv(x, cout=4, k=1), net.const([[*corners, *corners + 30]]))
    rows = net.op("Concat", net.op("Reshape", boxes, net.ints(1, 4, 256)), scores, axis=1)
    rows = net.op("Transpose", rows, perm=[0, 2, 1])
    if selection == "TopK":
        _, cells = net.op("TopK", scores, net.ints(12), outputs=2)
    else:
        boxes = net.op("Slice", rows, net.ints(0), net.ints(4), net.ints(2))
        limits = net.ints(50), net.const([0.5]), net.const([0.3])
        kept = net.op("NonMaxSuppression", boxes, scores, *limits)
        cells = net.op("Gather", kept, net.ints(2), axis=1)
    return net.model(net.op("Gather", rows, net.op("Reshape", cells, net.ints(-1)), axis=1))


def detector_data(count=16):
    return with_specks(count, (32, 16, 16), 6, specks=12)


def classifier(with_label=False):
    net = Net(np.float32)
    x = net.relu(net.conv(net.relu(net.conv(net.input(1, 32, 8, 8)))))
    x = net.op("Flatten", net.op("GlobalMaxPool", x))
    logits = net.op("Gemm", x, net.const(net.rng.normal(size=(32, 10))), net.weight(10))
    return net.model(logits, *([net.op("ArgMax", logits, axis=1)] if with_label else []))


def language_model(noise=0.0, classes=300, mask=None):
    """With few `classes` it tags each token. Its logits share a large offset, as GPT-2's do."""
    net = Net(np.float32)
    table = net.const(net.rng.normal(size=(300, 32)))
    x = net.op("Gather", table, net.input(1, 12, dtype=np.int64))
    if mask:
        net.input(1, 12, name=mask, dtype=np.int64)
    weight = net.rng.normal(0, 0.5, (32, classes)) + net.rng.normal(0, 1, (32, classes)) * noise
    return net.model(net.op("Add", net.op("MatMul", x, net.const(weight)), net.const([-80.0])))


def passing_on(arrays, change=None):
    """Each input is an output, so the data says what the outputs are. `change` adds to them."""
    net = Net(np.float32)
    inputs = {name: net.input(1, *a.shape[1:], name=name) for name, a in arrays.items()}
    added = {name: net.const((change or {}).get(name, 0)) for name in inputs}
    return net.model(*(net.op("Add", x, added[name]) for name, x in inputs.items()))


def anchors(count=8, rows=1200, classes=5, objects=3):
    """Return centred boxes, class probabilities, and which rows are objects.

    Three anchors find each object. The objects' rows are the same in every sample.
    """
    rng = np.random.default_rng(2)
    boxes = np.concatenate(
        [rng.uniform(0, 640, (count, rows, 2)), np.full((count, rows, 2), 40)], 2
    )
    scores, found = rng.uniform(0, 0.02, (count, rows, classes)), np.zeros(rows, bool)
    for index in range(objects):
        own = slice(3 * index, 3 * index + 3)
        boxes[:, own, :2] = 100 + 150 * index + rng.uniform(0, 2, (count, 3, 2))
        scores[:, own, index], found[own] = rng.uniform(0.6, 0.9, (count, 3)), True
    return boxes + rng.uniform(0, 1, boxes.shape), scores, found
