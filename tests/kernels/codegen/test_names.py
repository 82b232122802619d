import pytest

import tilewright as tw
from tilewright.kernels.backends.compile import emit_assembly, emit_llvm
from tilewright.kernels.backends.derive import default_schedule
from tilewright.kernels.target import resolve_target


def generated(name, target):
    x = tw.placeholder((tw.var(f"{name}n"), 64), name=f"{name}x")
    k = tw.reduce_axis(64, name=f"{name}k")
    total = tw.compute(x.shape[:1], lambda i: tw.sum(x[i, k], axis=k), name=f"{name}total")
    centred = tw.compute(x.shape, lambda i, j: x[i, j] - total[i], name=f"{name}centred")
    schedule = default_schedule(tw.Workload([x], [centred], name, sizes={f"{name}n": 8}), target, 2)
    return emit_llvm(schedule, target) + emit_assembly(schedule, target)


@pytest.mark.parametrize("target", ["x86-64-v3", "cuda:sm_90"])
def test_users_names_never_reach_the_code(target):
    awkward = "\"' */ <script>\n}\\ %0 @f 卷积"
    assert generated(awkward, resolve_target(target)) == generated("plain", resolve_target(target))
