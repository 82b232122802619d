"""Operators on tensors, and the specs that name whole workloads."""
