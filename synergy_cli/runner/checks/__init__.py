"""Assertions about the values of a run."""
