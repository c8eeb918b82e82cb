"""Exact values of binary methods, computed from the structure of a tree ensemble."""
