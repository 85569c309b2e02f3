"""What vLLM and SGLang share."""
