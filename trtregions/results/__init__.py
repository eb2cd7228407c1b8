"""Defines what the public functions return, and assembles each result."""
