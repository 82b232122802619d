"""Quasi-affine index arithmetic, and what can be proved about it."""
