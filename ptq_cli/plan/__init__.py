"""The plan: everything that headers and a recipe can decide before a weight is read."""
