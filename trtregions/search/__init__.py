"""Searches for a faster plan that keeps its accuracy, for `quantize` and `tune` alike."""
