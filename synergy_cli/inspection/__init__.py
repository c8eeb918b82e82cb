"""A summary of a model's inputs and outputs, and a spec template for it."""
