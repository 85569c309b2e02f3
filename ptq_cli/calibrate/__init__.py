"""Running calibration batches through observer hooks, and drawing conclusions from what they saw."""
