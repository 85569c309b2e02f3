"""Number formats and schemes, as plain values."""
