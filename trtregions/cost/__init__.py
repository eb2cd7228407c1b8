"""Estimates what kernels cost, and holds the one ranking of two engines."""
