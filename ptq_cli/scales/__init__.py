"""Choosing scales: strategies are functions from blocks of values to a range or a scale."""
