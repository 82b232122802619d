"""What a graph of tensors computes, and how its stages read one another."""

from tilewright.kernels.analysis.access import AccessAnalyzer
from tilewright.kernels.analysis.dag import ComputeDAG

__all__ = ["AccessAnalyzer", "ComputeDAG"]
