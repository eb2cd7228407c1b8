"""Measures a plan's accuracy on the user's data, and finds what causes its loss."""
