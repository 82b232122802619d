"""Tensor expressions: the nodes, the language that users write, and workloads."""
