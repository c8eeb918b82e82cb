"""Image files as model inputs, with pixels or regions as features."""
