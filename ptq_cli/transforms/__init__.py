"""Changes to the weights that leave the model's outputs as they were. Those that need data are in calibrate/."""
