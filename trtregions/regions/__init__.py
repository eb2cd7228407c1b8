"""Regions, and the searches that find them."""
