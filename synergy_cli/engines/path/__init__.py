"""The gradient methods: integrals of derivatives along the straight path from the baseline to the row.

Symbols: n features, m players (the features that a path differentiates by), order k, position t in [0, 1] on the
path, and position u in [0, 1]ᵐ by player. A pair is a (row, baseline) pair. `sigma` is a rounding noise's standard
deviation, and `eps` a relative precision.
"""
