"""Checks an engine for Q/DQ placement that costs speed. Each check stands beside its fixes."""
