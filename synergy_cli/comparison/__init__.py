"""Aggregating and comparing stored results: `summary` and `diff`."""
