"""Calibration: replaying samples through the model, and solving each block on the inputs that it gets."""
