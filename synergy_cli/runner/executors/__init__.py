"""Where chunks run: threads, worker processes or Dask."""
