"""Choosing codes once there are scales."""
