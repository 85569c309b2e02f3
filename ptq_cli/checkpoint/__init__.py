"""Safetensors checkpoints: finding them, reading them by rows, and writing them."""
