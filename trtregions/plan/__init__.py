"""Describes a quantization as a plan, reads one from a model, and writes one back."""
