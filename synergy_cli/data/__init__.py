"""From the user's files to features and baselines."""
