"""Rounding weights to codes under a layer's Hessian: error feedback and descent."""
