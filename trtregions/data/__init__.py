"""Reads the user's data into batches that fit a model."""
