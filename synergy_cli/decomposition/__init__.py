"""The functional decomposition of a model over a data set."""
