"""A small language model, with a KV cache or without, whose next token is worth predicting."""

import numpy as np

from tests.graphs import Net

WIDTH, HEADS, WORDS = 256, 4, 300
SIZE = WIDTH // HEADS


def decoder(cache=True, past="past", new="new", opset=17):
    """One block and its head. `past` and `new` are the lengths of the cache and of the ids."""
    net = Net(np.float32, opset)
    ids = net.input(1, new, name="ids", dtype=np.int64)
    table = net.rng.normal(size=(WORDS, 24)) @ net.rng.normal(0, 0.2, (24, WIDTH))
    x, presents = net.op("Gather", net.const(table), ids), []

    def heads(name):
        split = net.op(
            "Reshape", net.linear(x, WIDTH, WIDTH, name=name), net.ints(1, -1, HEADS, SIZE)
        )
        own = net.op("Transpose", split, perm=[0, 2, 1, 3])
        if cache and name != "q":
            earlier = net.input(1, HEADS, past, SIZE, name=f"past_{name}")
            presents.append(own := net.op("Concat", earlier, own, axis=2, name=f"present_{name}"))
        return own

    query, key, value = map(heads, "qkv")
    scores = net.op("MatMul", query, net.op("Transpose", key, perm=[0, 1, 3, 2]), name="qk")
    scores = net.op("Add", net.op("Mul", scores, net.const(SIZE**-0.5)), _causal(net, query, key))
    context = net.op("MatMul", net.op("Softmax", scores, axis=-1), value, name="pv")
    joined = net.op(
        "Reshape", net.op("Transpose", context, perm=[0, 2, 1, 3]), net.ints(1, -1, WIDTH)
    )
    x = net.norm(net.op("Add", x, net.linear(joined, WIDTH, WIDTH, name="out")), WIDTH)
    return net.model(net.matmul(x, WIDTH, WORDS, name="head"), *presents)


def _causal(net, query, key):
    def length(tensor):
        return net.op("Gather", net.op("Shape", tensor), net.const(2, np.int64))

    zero, one, total = net.const(0, np.int64), net.const(1, np.int64), length(key)
    asking = net.op("Range", net.op("Sub", total, length(query)), total, one)
    is_seen = net.op(
        "LessOrEqual", net.op("Range", zero, total, one), net.op("Unsqueeze", asking, net.ints(1))
    )
    return net.op("Where", is_seen, net.const(0), net.const(np.finfo(np.float32).min))


def token_ids(count=12, length=20, seed=0):
    return {"ids": np.random.default_rng(seed).integers(WORDS, size=(count, length))}
