import math
import operator

import numpy as np
import pytest

import tilewright as tw
from tests.kernels.against_numpy import assert_computes, erf

SPECIAL = [0.0, 1.0, -1.0, 0.3, -2.5, 7.0, 100.0, -100.0, 1e30, np.inf, -np.inf, np.nan]


def mapped(function, *dtypes, n=37):
    inputs = [tw.placeholder(n, dtype, f"x{place}") for place, dtype in enumerate(dtypes)]
    return tw.Workload(inputs, [tw.compute(n, lambda i: function(*(x[i] for x in inputs)), "y")])


def element(dtype):
    return tw.placeholder(4, dtype, "A")[0]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["abs", "sqrt", "exp", "log", "expm1", "log1p", "tanh", "erf", "sin", "cos"])
def test_functions_follow_numpy_at_infinities_and_nan_too(name, dtype):
    values = np.array(SPECIAL, dtype)
    function = erf if name == "erf" else getattr(np, name)
    assert_computes(mapped(getattr(tw, name), dtype, n=len(values)), function, [values])


@pytest.mark.parametrize(
    ("ours", "numpys"),
    [(op, op) for op in (operator.add, operator.sub, operator.mul, operator.truediv, operator.pow)]
    + [(tw.maximum, np.maximum), (tw.minimum, np.minimum), (tw.atan2, np.arctan2)],
)
def test_float_operators_follow_numpy_on_every_pair_of_special_values(ours, numpys):
    left, right = (side.ravel().astype("float32") for side in np.meshgrid(SPECIAL, SPECIAL))
    assert_computes(mapped(ours, "float32", "float32", n=len(left)), numpys, [left, right])


@pytest.mark.parametrize("compare", [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne])
def test_comparisons_with_nan_are_false_except_for_unequal(compare):
    left, right = (side.ravel().astype("float32") for side in np.meshgrid(SPECIAL, SPECIAL))
    workload = mapped(lambda a, b: compare(a, b).astype("uint8"), "float32", "float32", n=len(left))
    assert_computes(workload, lambda a, b: compare(a, b).astype("uint8"), [left, right])


@pytest.mark.parametrize("exponent", [0.5, -0.5, 1.5, 0, 3, -3])
def test_a_power_means_the_same_whether_its_exponent_is_a_number_or_data(exponent):
    base = np.array([-np.inf, -0.0, 0.0, 4.0, -4.0, np.inf, np.nan], "float32")
    x, y = tw.placeholder(7), tw.placeholder(())
    powers = [tw.compute(7, lambda i, e=e: x[i] ** e) for e in (exponent, y)]
    results = np.array(tw.build(tw.Workload([x, y], powers))(base, exponent))

    np.testing.assert_array_equal(*results)
    np.testing.assert_array_equal(*np.signbit(results) & ~np.isnan(results))


def test_numbers_stand_on_either_side():
    def formula(x):
        return (2 - x) * (3 / (x * x + 1)) + 2**x - np.float32(0.5) * x

    assert_computes(mapped(formula, "float32"), formula)


def test_conditions_combine_and_count_as_zero_or_one():
    workload = mapped(lambda a, b: tw.where(~((a > 0) & (b > 0)) | (a > 0.5), a, b) + (a < b), "float32", "float32")
    assert_computes(workload, lambda a, b: np.where(~((a > 0) & (b > 0)) | (a > 0.5), a, b) + (a < b))


def test_a_float_becomes_an_integer_by_truncation():
    values = np.array([-2.7, -0.5, 0.5, 2.7, 100.9], "float32")
    assert_computes(mapped(lambda x: x.astype("int8"), "float32", n=5), lambda x: x.astype("int8"), [values])


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        ("float32", "float64", "float64"),
        ("int8", "float32", "float32"),
        ("int32", "float32", "float64"),
        ("int8", "int64", "int64"),
        ("uint8", "int32", "int32"),
        ("int8", "uint8", "int32"),
        ("int16", "uint8", "int16"),
        ("int32", "uint32", "int64"),
    ],
)
def test_types_promote(first, second, result):
    assert (element(first) + element(second)).dtype == (element(second) + element(first)).dtype == result


@pytest.mark.parametrize(("dtype", "number"), [("float32", 0.1), ("float64", 0.1), ("int8", 3), ("uint8", 200)])
def test_a_python_number_takes_the_precision_of_the_other_operand(dtype, number):
    workload = mapped(lambda x: x * number, dtype, n=1)
    result = tw.build(workload)(np.ones(1, dtype))
    assert result.dtype == dtype
    assert result[0] == np.dtype(dtype).type(number)


def test_a_rank_zero_input_takes_a_python_number():
    alpha, x = tw.placeholder((), name="alpha"), tw.placeholder(3, name="x")
    kernel = tw.build(tw.Workload([alpha, x], [tw.compute(3, lambda i: alpha[()] * x[i])]))
    np.testing.assert_array_equal(kernel(2.5, np.arange(3, dtype="float32")), [0, 2.5, 5])


@pytest.mark.parametrize(
    ("misuse", "remedy"),
    [
        (lambda x: 1 if x > 0 else 2, r"tw\.where"),
        (lambda x: x > 0 and x < 1, r"&, \| and ~"),
        (lambda x: 0 < x < 1, r"\(a < i\) & \(i < b\)"),
        (lambda x: max(x, 0), r"tw\.maximum"),
        (math.exp, r"tw\.exp"),
        (lambda x: [1, 2][x], "tw.placeholder for a table"),
        (lambda x: x > 0 & x, "put each comparison in parentheses"),
        (lambda x: tw.where(x, 1, 2), "takes conditions"),
        (lambda x: x // 2, r"write tw\.floor\(a / b\)"),
        (lambda x: x.astype("int32") % 0, "divides by zero"),
        (lambda x: x.astype("int8") + 300, "does not fit in int8"),
        (lambda x: x.astype("complex64"), "use one of float32"),
        (lambda x: x + "1", "a str cannot be part of an expression"),
        (lambda x: x < tw.placeholder(3, name="B"), r"index it, as in B\[i\]"),
        (lambda x: tw.placeholder(3)[x], "is a float"),
        (lambda x: tw.placeholder((3, 3))[0], "takes 2 indices, not 1"),
        (lambda x: tw.max(x, 0), r"write tw\.maximum"),
        (lambda x: tw.sum(x, [tw.reduce_axis(3)] * 2), "twice"),
    ],
)
def test_a_misuse_is_refused_with_what_to_write(misuse, remedy):
    with pytest.raises(tw.DefinitionError, match=remedy):
        misuse(element("float32"))
