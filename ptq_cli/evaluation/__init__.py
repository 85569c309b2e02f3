"""Measuring how far a quantized model's outputs moved."""
