"""Changes to the weights that leave the model's outputs as they were: rotations, smoothing and equalization."""
