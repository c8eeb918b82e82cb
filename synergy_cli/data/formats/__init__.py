"""File formats, read as raw tables."""
