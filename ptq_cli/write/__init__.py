"""Writing a folder of safetensors files that appears whole or not at all."""
