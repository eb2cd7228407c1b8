"""Holds what each compiler does on each GPU: facts as data, each with its source."""
