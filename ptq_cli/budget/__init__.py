"""Choosing a scheme for each layer, so that a model of a given size loses the least."""
