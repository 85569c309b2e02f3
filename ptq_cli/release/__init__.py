"""A quantized folder: its manifest, and reading it back."""
