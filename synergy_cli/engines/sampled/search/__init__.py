"""The search for the strongest sets of a wide game."""
