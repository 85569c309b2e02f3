"""Finding a checkpoint and reading its tensors."""
