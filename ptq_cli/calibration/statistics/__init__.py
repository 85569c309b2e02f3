"""Observers: statistics of the inputs of layers, and the scales and importances that follow from them."""
