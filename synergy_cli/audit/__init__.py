"""Tests of the axioms that run the real engines, on synthetic functions ("probes") and on a user's rows."""
