"""Faults to plant in the compiler, each of a kind that compilers really have, to show that the fuzzer finds them."""

from tilewright.kernels.codegen import functions, memory
from tilewright.kernels.lower import partition, reduction, scratch


def tail_loads_are_not_masked():
    """Every result is right, so only the guard pages can tell."""
    memory.Memory.needs_mask = lambda self, load: load.gathered is not None


def every_reduction_starts_from_zero():
    reduction.identity = lambda reducer, dtype: 0


def a_partitioned_loop_starts_late():
    partition.ceil_div = lambda value, divisor: value // divisor + 1


def scratch_is_reused_too_soon():
    functions.lay_out = lambda buffers: scratch.lay_out([each._replace(last=each.last - 1) for each in buffers])


FAULTS = [
    tail_loads_are_not_masked,
    every_reduction_starts_from_zero,
    a_partitioned_loop_starts_late,
    scratch_is_reused_too_soon,
]
