"""The tuner: turns findings into edits, and keeps those that a rebuild shows to help."""
