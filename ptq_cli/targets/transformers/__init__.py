"""transformers, with compressed-tensors."""
