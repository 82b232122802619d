import numpy as np
import pytest

import tilewright as tw
from tests.kernels.against_numpy import assert_computes

A, X, N = tw.placeholder((4, 6), name="A"), tw.placeholder(6, name="x"), tw.var("n")


def assert_same(formula, *shapes, **sizes):
    inputs = [tw.placeholder(shape) for shape in shapes]
    assert_computes(tw.Workload(inputs, formula(*inputs), sizes=sizes), formula)


def test_arithmetic_broadcasts_and_takes_numbers_on_either_side():
    assert_same(lambda a, b, c: abs(2 * a + b) ** 1.5 / (3 - c) - -a * np.float32(0.5), (3, 1, 5), (4, 1), ())
    assert_same(lambda a: ((a * 99).astype("int32") // 3 << 1) % 7 ^ ~a.astype("int32"), 9)


def test_functions_take_tensors_and_sizes():
    x = tw.placeholder(N)
    workload = tw.Workload([x], N * tw.maximum(tw.exp(x), 1) / N**2, sizes={"n": 5})
    assert_computes(workload, lambda x: np.maximum(np.exp(x), 1) / 5)


@pytest.mark.parametrize(
    "shapes", [((4, 6), 6), (6, (6, 3)), (6, 6), ((2, 4, 6), 6), (6, (2, 6, 3)), ((2, 1, 4, 6), (3, 6, 5))]
)
def test_products_follow_numpy(shapes):
    assert_same(lambda a, b: a @ b, *shapes)


def test_a_product_finds_the_winners_of_the_spec():
    b = tw.placeholder((6, 5))
    assert tw.Workload([A, b], A @ b).key == tw.workload("matmul:m=4,n=5,k=6").key


@pytest.mark.parametrize("rows", [7, N])
@pytest.mark.parametrize(
    "formula",
    [
        lambda a: a.T @ a,
        lambda a: a[2:] - 2 * a[1:-1] + a[:-2],
        lambda a: a[::-1, 1::2] + a[-1, None, :2],
        lambda a: a[:99:3, ..., None] * a[:99:3, None],
        lambda a: a[:0:-2, 0],
    ],
)
def test_slices_and_transposes_follow_numpy(formula, rows):
    assert_same(formula, (rows, 5), **({"n": 7} if rows is N else {}))


def test_slices_are_cut_to_fit_a_symbolic_extent():
    x, parts = tw.placeholder(N), np.s_[-3:, -4:-1, -3:99:2, :-3:-1, 4::-2, 7:-4:-1]
    kernel = tw.build(tw.Workload([x], [x[part] for part in parts]), threads=1)
    for values in (np.arange(n, dtype="float32") for n in (1, 2, 5, 9)):
        assert [each.tolist() for each in kernel(values)] == [values[part].tolist() for part in parts]


def test_a_tensor_of_rank_zero_is_still_a_value_inside_a_stage():
    alpha = tw.placeholder(())
    scaled = tw.compute(6, lambda i: alpha * X[i] + (alpha < X[i]) * np.float32(2) + (np.float32(0) < X[i]))
    assert len(tw.Workload([alpha, X], scaled).tensors) == 3


@pytest.mark.parametrize(
    ("misuse", "remedy"),
    [
        (lambda: A + A.T, "cannot broadcast"),
        (lambda: A @ A, "dimension 1 of A.* to equal dimension 0"),
        (lambda: A @ 2, "takes tensors"),
        (lambda: A + np.ones(6), r"tw\.placeholder"),
        (lambda: np.ones(6) + A, r"tw\.placeholder"),
        (lambda: A > 0, r"ops\.elementwise"),
        (lambda: A[0], r"takes 2 indices, not 1.*A\[0, :\]"),
        (lambda: A[:, :, :], "at most 2 indices"),
        (lambda: A[::0], "other than 0"),
        (lambda: tw.compute(4, lambda i: A[i, :]), r"tw\.reduce_axis for a range"),
        (lambda: tw.compute(6, lambda i: X * X[i]), r"index it, as in x\[i\]"),
        (lambda: tw.compute(6, lambda i: X[i] * X), r"index it, as in x\[i\]"),
        (lambda: tw.compute(6, lambda i: X[i] - X[-1]), r"from the end: write 5"),
        (lambda: tw.compute(6, lambda i: np.sqrt(X[i])), r"write tw\.sqrt"),
        (lambda: tw.compute(6, lambda i: np.arctan2(X[i], 1)), r"write tw\.atan2"),
        (lambda: tw.compute(6, lambda i: np.where(X[i] > 0, 1, 2)), r"write tw\.where"),
        (lambda: tw.compute(6, lambda i: np.sinh(X[i])), r"build it from"),
        (lambda: np.exp(A), r"write tw\.exp"),
        (lambda: tw.sum(A, axis=0), r"ops\.sum\(A, axis=0\)"),
        (lambda: tw.reduce_axis(1, 5), r"tw\.reduce_axis\(\(1, 5\)\)"),
    ],
)
def test_a_misuse_is_refused_with_what_to_write(misuse, remedy):
    with pytest.raises(tw.DefinitionError, match=remedy):
        misuse()
