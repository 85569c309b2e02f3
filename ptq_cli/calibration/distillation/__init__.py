"""Tuning the scales and norms of the whole written model against the original's outputs."""
