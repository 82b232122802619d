import numpy as np
import pytest

import tilewright as tw
from tilewright import ops
from tilewright.kernels.backends.compile import compile_schedule
from tilewright.kernels.backends.derive import default_schedule, derive
from tilewright.kernels.schedule.winograd import added_error
from tilewright.kernels.space.rewrites import possible_rewrites
from tilewright.kernels.target import host_target

SPEC = "conv2d:n=2,c=9,h=7,w=13,f=17,kernel=3,pad=1"


def with_tile(workload, tile):
    return derive(workload, host_target(), 2, choosing(tile), rewrites=True)


def choosing(tile):
    return lambda choice: tile if choice.name.endswith(".winograd") else choice.default


def convolved(image, filters):
    windows = np.lib.stride_tricks.sliding_window_view(image.astype(np.longdouble), (3, 3), (2, 3))
    return np.einsum("nchwrs,fcrs->nfhw", windows, filters.astype(np.longdouble))


def random_inputs(workload):
    rng = np.random.default_rng(0)
    return [rng.normal(size=tensor.shape).astype(tensor.dtype) for tensor in workload.inputs]


@pytest.mark.parametrize(
    ("tile", "spec"), [(2, SPEC), (4, SPEC), (4, SPEC + ",dtype=float64"), (4, SPEC.replace("c=9", "c=512"))]
)
def test_the_error_stays_within_the_declared_bound(tile, spec):
    workload = tw.workload(spec)
    sch, (image, filters) = with_tile(workload, tile), random_inputs(workload)
    exact = convolved(np.pad(image, [(0, 0), (0, 0), (1, 1), (1, 1)]), filters)

    error = np.abs(tw.build(sch)(image, filters) - exact).max() / np.abs(exact).max()

    assert error < added_error(sch.stages) == 128 * np.finfo(image.dtype).eps


def test_any_layout_is_recognised_and_constant_filters_are_transformed_ahead():
    x, w = tw.placeholder((11, 8, 8)), tw.placeholder((3, 3, 8, 10))
    r, s, c = tw.reduce_axis(3), tw.reduce_axis(3), tw.reduce_axis(8)
    conv = tw.compute((9, 6, 10), lambda y, z, f: tw.sum(w[r, s, c, f] * x[y + r, z + s, c], [r, s, c]))
    workload = tw.Workload([x, w], [ops.relu(conv)], constants=[w])
    sch, (image, filters) = with_tile(workload, 4), random_inputs(workload)
    exact = convolved(image.transpose(2, 0, 1)[None], filters.transpose(3, 2, 0, 1))[0].transpose(1, 2, 0)

    assert sum(compile_schedule(sch, host_target()).prepared) >= 36 * 8 * 10 * 4
    np.testing.assert_allclose(tw.build(sch).bind(filters)(image), np.maximum(exact, 0).astype(float), atol=1e-4)


def test_the_rules_rewrite_only_if_permitted():
    workload = tw.workload(SPEC)

    assert possible_rewrites(workload) == ("winograd",)
    assert added_error(default_schedule(workload, host_target(), 1).stages) == 0
    assert derive(workload, host_target(), 2, choosing(4)).trace.rewrites == ()
    assert tw.Trace.from_json(with_tile(workload, 4).trace.as_json()).rewrites == ("winograd",)


@pytest.mark.parametrize("change", ["stride=2", "dilation=2", "dtype=int32", "groups=2"])
def test_other_convolutions_are_refused(change):
    workload = tw.workload(f"conv2d:n=1,c=16,h=9,w=9,f=16,kernel=3,{change}")
    sch = tw.Schedule(workload)

    assert possible_rewrites(workload) == ()
    with pytest.raises(tw.ScheduleError, match="not a 3×3 convolution"):
        sch.rewrite(sch.get_block("conv"), "winograd")
