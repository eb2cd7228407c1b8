"""Predicts the layers of classic TensorRT from the facts in `targets/`. Nothing is built."""
