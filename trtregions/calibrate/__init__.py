"""Chooses scales from data: ranges, smoothing, weight scales and bias corrections."""
