"""The version of ptq."""

__version__ = "0.2.0"
