"""Reads ONNX once into a frozen graph."""
