"""The documents that commands return: plain data, ready for JSON."""
