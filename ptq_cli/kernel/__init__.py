"""The quantize-error kernel: its interface, the torch reference and the native CPU bodies."""
