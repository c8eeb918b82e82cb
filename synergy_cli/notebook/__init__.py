"""What a result does in a notebook: it shows itself, plots, and converts to other libraries' types."""
