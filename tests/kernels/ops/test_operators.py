import numpy as np
import pytest

import tilewright as tw
from tests.kernels.against_numpy import assert_computes
from tilewright import ops


def workload_of(function, *shapes, **sizes):
    inputs = [tw.placeholder(shape, name=f"x{place}") for place, shape in enumerate(shapes)]
    return tw.Workload(inputs, [function(*inputs)], sizes=sizes)


CUBE = [(3, 4, 5)]
CASES = {
    "add": (ops.add, np.add, [(3, 1, 5), (4, 1)]),
    "multiply": (ops.multiply, np.multiply, [(), (4, 5)]),
    "bias_add": (lambda x, b: ops.bias_add(x, b, axis=0), lambda x, b: x + b[:, None], [(3, 5), (3,)]),
    "cast": (lambda x: ops.cast(x, "float64"), lambda x: x, CUBE),
    "sigmoid": (ops.sigmoid, lambda x: 1 / (1 + np.exp(-x)), CUBE),
    "silu": (ops.silu, lambda x: x / (1 + np.exp(-x)), CUBE),
    "transpose": (lambda x: ops.transpose(x, (1, -1, 0)), lambda x: x.transpose(1, 2, 0), CUBE),
    "reshape": (lambda x: ops.reshape(x, (10, 1, 6)), lambda x: x.reshape(10, 1, 6), CUBE),
    "pad": (
        lambda x: ops.pad(x, [(0, 2), 0, 1], 7),
        lambda x: np.pad(x, [(0, 2), (0, 0), (1, 1)], constant_values=7),
        CUBE,
    ),
    "sum": (ops.sum, np.sum, CUBE),
    "max": (lambda x: ops.max(x, (-1, 0), keepdims=True), lambda x: x.max((-1, 0), keepdims=True), CUBE),
    "min": (lambda x: ops.min(x, 1), lambda x: x.min(1), CUBE),
    "mean": (lambda x: ops.mean(x, (0, 1)), lambda x: x.mean((0, 1)), CUBE),
    "softmax": (lambda x: ops.softmax(x, 1), lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True), CUBE),
    "matmul": (ops.matmul, np.matmul, [(2, 1, 3, 4), (5, 4, 6)]),
    "dense": (ops.dense, lambda x, w: x @ w.T, [(2, 3, 4), (6, 4)]),
    "oblong pool": (
        lambda x: ops.max_pool2d(x, (2, 3), (2, 3)),
        lambda x: x.reshape(1, 2, 2, 2, 3, 3).max((3, 5)),
        [(1, 2, 4, 9)],
    ),
    "one operator twice": (
        lambda x, w: ops.relu(ops.matmul(ops.relu(ops.matmul(x, w)), w)),
        lambda x, w: np.maximum(np.maximum(x @ w, 0) @ w, 0),
        [(3, 9), (9, 9)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_it_matches_numpy(name):
    ours, numpys, shapes = CASES[name]
    assert_computes(workload_of(ours, *shapes), numpys)


@pytest.mark.parametrize("name", ["sum", "mean"])
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32", "bool"])
def test_integers_widen_as_in_numpy(name, dtype):
    data = np.array([True] * 3 if dtype == "bool" else [np.iinfo(dtype).max, 100, 7], dtype)
    x = tw.placeholder(3, dtype)
    result = tw.build(tw.Workload([x], [getattr(ops, name)(x)]))(data)
    np.testing.assert_array_equal(result, getattr(np, name)(data), strict=True)


def test_take_gathers_along_an_axis():
    x, picks = tw.placeholder((3, 7, 5)), tw.placeholder((2, 4), "int32")
    assert_computes(tw.Workload([x, picks], [ops.take(x, picks, axis=1)]), lambda x, picks: x.take(picks, 1))


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, w: ops.avg_pool2d(ops.conv2d(x, w, 2, 1), 2), lambda n, m: [(n, 2, m, m + 1), (3, 2, 3, 3)]),
        (ops.layer_norm, lambda n, m: [(n, m), (m,), (m,)]),
        (ops.attention, lambda n, m: [(2, n, m)] * 3),
        (lambda x: ops.reshape(x, [x.shape[0] * x.shape[1]]), lambda n, m: [(n, m)]),
    ],
    ids=["conv", "layer_norm", "attention", "reshape"],
)
def test_symbolic_extents_give_what_constant_ones_do(function, shapes):
    symbolic = workload_of(function, *shapes(tw.var("n"), tw.var("m")), n=3, m=9)
    constant = tw.build(workload_of(function, *shapes(3, 9)))
    assert_computes(symbolic, lambda *arrays: constant(*(array.astype("float32") for array in arrays)))


@pytest.mark.parametrize(
    ("function", "shapes", "message"),
    [
        (ops.add, [(3, 4), (3,)], "cannot broadcast"),
        (ops.matmul, [(3, 4), (5, 6)], "needs dimension 1 of x0.* to equal dimension 0 of x1"),
        (ops.matmul, [(3, 4), ()], "one dimension or more"),
        (ops.bias_add, [(3, 4), (1, 4)], "takes a tensor of rank 1"),
        (ops.conv2d, [(1, 4, 5, 5), (2, 3, 1, 1)], "needs weights with 4 channels"),
        (lambda x: ops.max_pool2d(x, 2, stride=0), [(1, 1, 4, 4)], "stride must be an integer of at least 1"),
        (lambda x: ops.sum(x, 3), CUBE, "does not name distinct axes"),
        (lambda x: ops.transpose(x, (0, 1)), CUBE, "all 3 axes"),
        (lambda x: ops.reshape(x, (7,)), CUBE, "number of elements"),
        (lambda x: ops.pad(x, [1]), CUBE, "a width for each"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(function, shapes, message):
    with pytest.raises(tw.DefinitionError, match=message):
        workload_of(function, *shapes)


def test_a_reshape_may_group_symbolic_extents_in_any_order():
    a, b, c = map(tw.var, "abc")
    x = tw.placeholder((a, 4, b, c))
    data = np.arange(120, dtype="float32").reshape(2, 4, 3, 5)

    result = tw.build(tw.Workload([x], [ops.reshape(x, (c * 2, b * 2, a))]))(data)

    np.testing.assert_array_equal(result, data.reshape(10, 6, 2))
    with pytest.raises(tw.DefinitionError, match="number of elements"):
        ops.reshape(x, (c * 4, b, b))
