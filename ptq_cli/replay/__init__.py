"""Block replay: running batches through a model one block at a time, forward and backward."""
