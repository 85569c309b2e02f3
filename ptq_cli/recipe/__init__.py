"""Recipes: what the user asks for, and what that means for one layer."""
