"""The result type and its file formats."""
