"""Faults to plant in the compiler, each of a kind that compilers really have, to show that the fuzzer finds them."""

from tilewright.kernels.codegen import builder, functions, memory
from tilewright.kernels.expr.nodes import Const
from tilewright.kernels.lower import partition, reduction, scratch, summation
from tilewright.kernels.space import site


def tail_loads_are_not_masked():
    """Every result is right, so only the guard pages can tell."""
    memory.Memory.needs_mask = lambda self, load: load.gathered is not None


def every_reduction_starts_from_zero():
    reduction.starting_value = lambda reducer, dtype: Const(0, dtype)


def a_partitioned_loop_starts_late():
    partition.ceil_div = lambda value, divisor: value // divisor + 1


def scratch_is_reused_too_soon():
    functions.lay_out = lambda buffers: scratch.lay_out([each._replace(last=each.last - 1) for each in buffers])


def long_sums_are_not_cut_into_blocks():
    summation.REGISTER_BLOCK = summation.MEMORY_BLOCK = 1 << 40


def division_multiplies_by_the_reciprocal():
    builder.Value.__truediv__ = lambda self, other: self * self.like(1.0).instruction("fdiv", other)


def winograd_is_offered_unasked():
    site.Derivation.rewrites = property(lambda self: True, lambda self, value: None)


# Each with the generator that must find it.
FAULTS = {
    tail_loads_are_not_masked: "graphs",
    every_reduction_starts_from_zero: "graphs",
    a_partitioned_loop_starts_late: "graphs",
    scratch_is_reused_too_soon: "graphs",
    long_sums_are_not_cut_into_blocks: "exactness",
    division_multiplies_by_the_reciprocal: "exactness",
    winograd_is_offered_unasked: "exactness",
}
