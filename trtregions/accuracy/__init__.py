"""Simulates a quantized model on the CPU, and measures its accuracy."""
