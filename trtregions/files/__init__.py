"""Reads users' files, and writes outputs so that nothing is lost."""
