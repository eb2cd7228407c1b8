"""Rewrites a float graph into the form that is quantized: folded, at a fit opset."""
