import pytest

import tilewright as tw
from tests.kernels.fuzz.cases import RUNNABLE
from tests.kernels.fuzz.harness import guarded_call
from tilewright.kernels.backends.compile import compile_schedule
from tilewright.kernels.backends.derive import derive
from tilewright.kernels.reference.reference import Reference
from tilewright.kernels.target import host_target


def pipeline(height, width, stride=1):
    """Windows of several heights, one of them padded and one a reduction."""
    x, k = tw.placeholder((height, width + 5), name="x"), tw.reduce_axis(3)
    a = tw.compute((height, width + 3), lambda i, j: tw.tanh(x[i, j] - x[i, j + 2]), "a")
    b = tw.compute(a.shape, lambda i, j: tw.sum(tw.where(i + k >= 2, a[i + k - 2, j], 1), k), "b")
    rows = (height - 3) // stride
    c = tw.compute((rows, width), lambda i, j: b[i * stride, j + 3] * b[i * stride + 3, j + 1] + a[i * stride, j], "c")
    return tw.Workload([x], [c])


@pytest.mark.parametrize("seed", range(8))
def test_sliding_windows_are_right_in_strips_and_at_any_step(seed):
    workload = pipeline(*[(41, 77), (30, 16), (53, 19, 2), (200, 130)][seed % 4])

    def chooser(choice):
        steps = {"slide": True, "depth": 1, "parallel": True, "step": choice.options[seed % len(choice.options)]}
        return steps.get(choice.name.partition(".rows.")[2], choice.default)

    sch, reference = derive(workload, host_target(), 1 + seed % 3, chooser), Reference(workload)
    compiled = compile_schedule(sch, RUNNABLE[seed % len(RUNNABLE)])

    assert "sch.slide" in str(sch.trace)
    assert reference.check(guarded_call(compiled, workload, reference.inputs, seed > 3)) is None


def test_a_window_cannot_slide_along_a_parallel_loop_and_stops_if_its_loop_becomes_one():
    sch = tw.Schedule(pipeline(20, 9))
    b, (rows, _) = sch.get_block("b"), sch.get_loops(sch.get_block("c"))
    sch.compute_at(b, rows)
    sch.slide(b)
    sch.parallel(rows)
    reference = Reference(sch.mod)

    assert reference.check(guarded_call(compile_schedule(sch, host_target()), sch.mod, reference.inputs, False)) is None
    with pytest.raises(tw.ScheduleError, match="serial loop"):
        sch.slide(b)
