"""The synergy function φ_S(x) of one or two features, over their range in the data."""
