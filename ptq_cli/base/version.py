"""The version of ptq."""

__version__ = "0.1.0"
