"""The scores of text models that have no class scores: one module for each value of `score`."""
