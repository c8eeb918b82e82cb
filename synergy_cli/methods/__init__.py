"""Each method once: its name, share rule, axioms and citation."""
