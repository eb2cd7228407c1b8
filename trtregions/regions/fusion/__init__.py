"""Predicts TensorRT's kernels from the graph alone. This is the fusion search."""
