"""The compressed-tensors layout, which transformers, vLLM and SGLang all load."""
