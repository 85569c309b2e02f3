"""The quantize-error kernel and the column sweep: their interface, the torch reference and the native bodies."""
