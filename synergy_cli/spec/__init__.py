"""The run specification: its schema, and its loader for YAML files."""
