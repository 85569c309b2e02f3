"""A release as a float checkpoint again."""
