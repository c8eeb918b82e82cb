"""The terms engine: it explains each term of a sum with the algorithm that suits it."""
