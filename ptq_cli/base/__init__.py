"""What any part may use: errors, limits, sizes, text, files, arrays and devices."""
