"""The traced schedule language."""
