"""The version of memtwin."""

__version__ = "0.1.0"
