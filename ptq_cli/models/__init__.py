"""Running a checkpoint as a torch model, one block at a time."""
