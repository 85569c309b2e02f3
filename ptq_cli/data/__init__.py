"""Calibration and evaluation data, from files to batches."""
