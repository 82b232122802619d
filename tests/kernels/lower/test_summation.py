"""Equal terms are the hardest for a sum, since every rounding leans the same way."""

import numpy as np
import pytest

import tilewright as tw
from tests.kernels.lower.printing import format_program
from tilewright import ops
from tilewright.kernels.backends.derive import default_schedule, derive
from tilewright.kernels.lower.passes import lower
from tilewright.kernels.target import host_target

TERM = np.float32(0.7)


def summed(shape, axis=None, function=ops.sum):
    x = tw.placeholder(shape)
    return tw.Workload([x], [function(x, axis)])


def assert_sums(schedule, terms, **sizes):
    workload = schedule.mod.with_sizes(**sizes) if sizes else schedule.mod
    first, *others = (workload.shape_of(tensor) for tensor in workload.inputs)
    result = tw.build(schedule, threads=2)(np.full(first, TERM), *(np.ones(shape, "float32") for shape in others))
    np.testing.assert_allclose(result, float(TERM) * terms, rtol=1e-5)


@pytest.mark.parametrize(
    ("workload", "terms"),
    [
        (summed(2_000_003), 2_000_003),
        (summed((100_001, 19), 0), 100_001),
        (summed((301, 5, 1003), (0, 2)), 301 * 1003),
        (summed((1000, 1500), None, ops.mean), 1),
        (tw.workload("matmul:m=3,n=18,k=100001"), 100_001),
        (tw.einsum("k,k", (1_000_001,), (1_000_001,)), 1_000_001),
    ],
)
def test_long_sums_stay_accurate_all_over_the_space(workload, terms):
    assert_sums(default_schedule(workload, host_target(), 1), terms)
    for seed in range(3):
        assert_sums(derive(workload, host_target(), 1 + seed, seed=seed), terms)


def test_twenty_million_ones_in_one_plain_loop():
    k = tw.reduce_axis(20_000_000)
    x = tw.placeholder((), name="x")

    assert tw.build(tw.Schedule(tw.Workload([x], [tw.compute((), lambda: tw.sum(x, k))])))(1.0) == 2e7


@pytest.mark.parametrize("decomposed", [False, True])
def test_a_reduction_loop_outside_the_tile_carries_its_blocks(decomposed):
    schedule = tw.Schedule(summed((tw.var("n"), 5), 0).with_sizes(n=8))
    i, k = schedule.get_loops(block := schedule.get_block(1))
    schedule.reorder(k, i)
    if decomposed:
        schedule.decompose_reduction(block, k)

    for n in (1, 127, 128, 129, 256, 257, 300_000):
        assert_sums(schedule, n, n=n)


@pytest.mark.parametrize(("shape", "axis"), [(("n",), None), (("n", 17), 0), (("n", 2, 3), (0, 2)), ((3, "n"), None)])
def test_a_kernel_that_was_planned_for_short_sums_takes_long_ones(shape, axis):
    workload = summed([tw.var("n") if extent == "n" else extent for extent in shape], axis).with_sizes(n=32)
    schedule = default_schedule(workload, host_target(), 1)

    for n in (1, 1025, 300_001):
        assert_sums(schedule, n * (3 if 3 in shape else 1), n=n)


@pytest.mark.parametrize("spec", ["matmul:m=64,n=64,k=4096", "row_sum:rows=4,cols=8192", "matmul:m=1,n=4096,k=4096"])
def test_short_sums_pay_nothing(spec):
    program = lower(default_schedule(tw.workload(spec), host_target(), 1), host_target())

    assert "float64" not in format_program(program)
