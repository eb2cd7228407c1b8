"""Runs the command line as `python -m trtregions`."""

from trtregions.cli import run

run()
