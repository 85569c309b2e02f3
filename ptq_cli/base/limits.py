"""Bounds on input, far above real use, so that a damaged or hostile file is refused quickly. docs/ lists them."""

HEADER_BYTES = 100_000_000  # the safetensors library's own limit
TENSORS = 1_000_000
TENSOR_AXES = 32
JSON_BYTES = 500_000_000
RECIPE_BYTES = 1_000_000
RECIPE_DEPTH = 32
RECIPE_VALUES = 200_000  # once aliases are expanded
SEARCH_CANDIDATES = 4096
