"""The exact engine: it enumerates coalitions."""
