"""Defines regions, and the searches that find them."""
