"""Traces a NumPy function into the graph."""
