"""The fusion search: predicts TensorRT's kernels from the graph alone."""
