"""Attributes an engine's layers to a graph's nodes, and scores regions against them."""
