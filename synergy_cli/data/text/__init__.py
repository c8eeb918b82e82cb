"""Texts as model inputs, with words or tokens as features."""
