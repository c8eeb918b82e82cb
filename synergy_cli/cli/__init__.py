"""One small module per command: the only user of typer, rich and exit codes."""
