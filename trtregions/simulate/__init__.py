"""Runs a graph under a plan on the CPU, so that every tensor can be seen."""
