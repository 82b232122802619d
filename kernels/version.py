"""The release. It stands in the lowest layer because records and exported libraries carry it."""

__version__ = "0.2.0"
