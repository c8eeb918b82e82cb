"""Graph transformations for gradient methods: reverse-mode automatic differentiation, and smoothing."""
