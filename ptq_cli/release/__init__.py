"""A quantized folder: its manifest, writing it, and reading it back."""
