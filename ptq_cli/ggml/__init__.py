"""GGUF files: where a model's tensors go in one, its metadata, and llama.cpp's own choice of types."""
