"""Holds the public functions. They check arguments, and leave the work to other packages."""
