"""Types and helpers that every other package uses. It depends on numpy alone."""
