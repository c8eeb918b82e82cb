"""A model's score as a sum of terms, read from its graph."""
