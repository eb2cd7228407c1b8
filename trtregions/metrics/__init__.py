"""Compares outputs with a reference's: the measure, the tasks and their bounds."""
