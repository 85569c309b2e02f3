"""What ONNX and MLX share: integers in groups."""
