"""Turns results into text, JSON, CSV, DOT and HTML."""
