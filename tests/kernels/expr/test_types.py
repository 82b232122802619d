import operator

import numpy as np
import pytest

import tilewright as tw
from tests.kernels.against_numpy import assert_computes
from tests.kernels.expr.test_terms import element, mapped
from tilewright import ops

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def every_pair(first, second):
    def awkward(dtype):
        limits = np.iinfo(dtype)
        values = (limits.min, -7, -1, 0, 1, 3, limits.bits - 1, limits.bits, 100, limits.max // 2 + 1, limits.max)
        return np.array([value for value in values if value >= limits.min], dtype)

    return [side.ravel() for side in np.meshgrid(awkward(first), awkward(second))]


def assert_all_equal(functions, *arrays, ours=None):
    """One kernel computes all the functions, after a round trip through JSON."""
    inputs = [tw.placeholder(array.shape, array.dtype) for array in arrays]
    workload = tw.Workload(inputs, [ops.elementwise(function, *inputs) for function in ours or functions])
    results = tw.build(tw.Workload.from_json(workload.to_json()))(*arrays)
    with np.errstate(all="ignore"):
        for result, function in zip(results, functions, strict=True):
            np.testing.assert_array_equal(result, function(*arrays), strict=True)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_divide_and_shift_as_numpys_do(dtype):
    functions = [lambda a, b: a * b + abs(-a) - b**3, operator.floordiv, operator.mod, operator.lt]
    functions += [operator.lshift, operator.rshift, lambda a, b: (a & b) ^ (~a | 5), lambda a, _: a.astype("float32")]
    assert_all_equal(functions, *every_pair(dtype, dtype))


def test_uint64_compares_exactly_with_a_signed_integer():
    comparisons = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
    assert_all_equal(comparisons, *every_pair("uint64", "int64"))
    assert_all_equal(comparisons, *every_pair("int64", "uint64"))


def test_a_hash_takes_constants_and_indices_of_64_unsigned_bits():
    x = tw.placeholder(9, "uint64")
    hashed = tw.compute(9, lambda i: ((x[i] + i) * 0x9E3779B97F4A7C15) >> 33)
    index = np.arange(9, dtype="uint64")
    assert_computes(tw.Workload([x], [hashed]), lambda x: ((x + index) * np.uint64(0x9E3779B97F4A7C15)) >> 33)


def test_shifts_and_masks_of_indices_are_proved_in_bounds():
    x = tw.placeholder(16)
    i = np.arange(8)
    picked = tw.compute(8, lambda i: x[i << 1] + x[(i + 13) & 15] + x[~i + 8] + x[i >> 1] + x[i ^ 5])
    assert_computes(tw.Workload([x], [picked]), lambda x: x[i * 2] + x[(i + 13) % 16] + x[7 - i] + x[i // 2] + x[i ^ 5])
    with pytest.raises(tw.DefinitionError, match="ranges from 0 to 28"):
        tw.compute(8, lambda i: x[i << 2])


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "uint16"])
def test_rounding_and_signs_follow_numpy(dtype):
    floats = [0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.5, 0.49999997, -7.2, 2.0**23 + 1, 1e30, np.inf, -np.inf, np.nan]
    data = np.array(floats if dtype.startswith("float") else [0, 1, 5, -3, -128]).astype(dtype)
    names = ["floor", "ceil", "round", "sign", "isnan"]
    assert_all_equal([getattr(np, name) for name in names], data, ours=[getattr(tw, name) for name in names])


@pytest.mark.parametrize("name", ["floor", "round", "sign", "isnan", "log1p", "expm1"])
def test_the_reference_follows_rounded_operands_through_a_function(name):
    workload = mapped(lambda x: getattr(tw, name)(x / 3), "float32")
    assert_computes(workload, lambda x: getattr(np, name)(x / 3))


def test_atan2_takes_rounded_operands_and_integers():
    assert_computes(mapped(lambda y, x: tw.atan2(y / 3, x), "float32", "int32"), lambda y, x: np.arctan2(y / 3, x))


def test_booleans_are_stored_read_combined_and_chosen():
    a, b, x = np.random.default_rng(0).integers(-1, 2, (3, 5, 131))
    a, b, x = a > 0, b > 0, x.astype("float32")
    ours = [lambda a, b, x: (a & ~b) ^ (x > 0), lambda a, b, x: x.astype("bool") | (a == b)]
    theirs = [*ours, lambda a, b, x: np.where(a, b, x < 0), lambda a, b, x: np.where(np.maximum(a, b), x, 2 * x)]
    ours += [lambda a, b, x: tw.where(a, b, x < 0), lambda a, b, x: tw.where(tw.maximum(a, b), x, 2 * x)]
    assert_all_equal(theirs, a, b, x, ours=ours)


@pytest.mark.parametrize(("ours", "numpys"), [(tw.max, np.any), (tw.min, np.all), (tw.sum, np.sum)])
def test_booleans_reduce(ours, numpys):
    x, k = tw.placeholder((3, 70), "bool"), tw.reduce_axis(3)
    assert_computes(tw.Workload([x], [tw.compute(70, lambda j: ours(x[k, j], k))]), lambda x: numpys(x, 0))


def test_a_choice_between_comparisons_alone_is_a_number():
    x = element("float32")
    assert tw.where(x > 0, x > 1, False).dtype == tw.maximum(x > 0, x > 1).dtype == "int64"


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "uint8"])
def test_a_product_is_checked_to_the_last_factor(dtype):
    x, k = tw.placeholder((3, 301), dtype), tw.reduce_axis(301)
    workload = tw.Workload([x], [tw.compute(3, lambda i: tw.prod(x[i, k], k))])
    assert_computes(workload, lambda x: x.prod(1, x.dtype))
    with pytest.raises(AssertionError):
        assert_computes(workload, lambda x: x[:, 1:].prod(1, x.dtype))


def joined(a, b):
    """The rows of both, less the column sums of `a`, and `a` doubled."""
    (m, width), k = a.shape, tw.reduce_axis(a.shape[0])
    rows = tw.compute(
        (m + b.shape[0], width), lambda i, j: tw.where(i < m, a[i, j], b[i - m, j]) - tw.sum(a[k, j], k), "rows"
    )
    return tw.Workload([a, b], [rows, ops.add(a, a)])


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(("m", "n"), [(0, 2), (2, 0), (0, 0)])
def test_empty_arrays_go_in_and_come_out(m, n, symbolic):
    extents = (tw.var("m"), tw.var("n")) if symbolic else (m, n)
    workload = joined(*(tw.placeholder((rows, 3)) for rows in extents))
    a, b = (np.arange(rows * 3, dtype="float32").reshape(rows, 3) for rows in (m, n))

    rows, doubled = tw.build(tw.Workload.from_json(workload.to_json()))(a, b)

    np.testing.assert_array_equal(rows, np.concatenate([a, b]) - a.sum(0), strict=True)
    np.testing.assert_array_equal(doubled, 2 * a, strict=True)
    if not symbolic:
        assert_computes(tw.Workload(workload.inputs, workload.outputs[1]), lambda a, b: 2 * a)


def test_an_element_of_an_empty_array_is_refused():
    x = tw.placeholder(tw.var("n"), name="x")
    first = tw.build(tw.Workload([x], [tw.compute((), lambda: x[0])]))
    with pytest.raises(tw.InputError, match=r"too small: stage compute reads x\[0\] out of bounds"):
        first(np.zeros(0, "float32"))
    with pytest.raises(tw.DefinitionError, match="which is empty"):
        tw.compute(3, lambda i: tw.placeholder(0)[tw.placeholder(3, "int32")[i]])
