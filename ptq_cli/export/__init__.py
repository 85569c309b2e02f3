"""Writing a release in other formats."""
