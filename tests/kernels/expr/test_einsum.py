import numpy as np
import pytest

import tilewright as tw
from tests.kernels.against_numpy import assert_computes


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("bij,bjk->bik", [(2, 5, 7), (2, 7, 3)]),
        ("ij, jk", [(5, 7), (7, 3)]),
        ("ba", [(5, 7)]),
        ("aB", [(5, 7)]),
        ("ii", [(7, 7)]),
        ("iij,j->i", [(4, 4, 9), (9,)]),
        ("i,j->ij", [(5,), (9,)]),
        (",i->i", [(), (9,)]),
        ("ij,kl->", [(2, 3), (4, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 6)]),
        ("i...j->j...", [(2, 3, 4, 5)]),
        ("ij,ij->i", [(5, 1), (5, 7)]),
        ("bi,ijk,bj->bk", [(5, 3), (3, 4, 7), (5, 4)]),
        ("ab,bc,cd,de,ef,fg,gh,hi,ij->aj", [(2, 2)] * 9),
    ],
)
def test_it_matches_numpy(subscripts, shapes):
    assert_computes(tw.einsum(subscripts, *shapes), lambda *arrays: np.einsum(subscripts, *arrays))


def test_integers_keep_their_type_and_wrap():
    assert_computes(tw.einsum("ij,jk", (3, 40), (40, 5), dtype="int8"), np.matmul)


@pytest.mark.parametrize(
    ("subscripts", "shapes", "dtypes"),
    [
        ("ij,i->i", [(3, 40), (3,)], ["int8", "int32"]),
        ("ij,j,k->ik", [(3, 40), (40,), (9,)], ["int8", "int8", "float32"]),
        ("j,j,k->k", [(40,), (40,), (2,)], ["uint8", "int8", "float32"]),
    ],
)
def test_operands_of_several_types_are_widened_before_any_is_summed(subscripts, shapes, dtypes):
    tensors = list(map(tw.placeholder, shapes, dtypes))
    arrays = [np.full(shape, 100, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
    kernel = tw.build(tw.Workload(tensors, [tw.ops.einsum(subscripts, *tensors)]))
    np.testing.assert_array_equal(kernel(*arrays), np.einsum(subscripts, *arrays), strict=True)


@pytest.mark.parametrize("shapes", [[(100, 100), (100, 100), (100, 1)], [(1, 100), (100, 100), (100, 100)]])
def test_operands_are_contracted_in_the_cheapest_order(shapes):
    assert tw.einsum("ij,jk,kl->il", *shapes).flops == 2 * (2 * 100 * 100)


def test_operands_that_are_not_neighbours_may_go_first():
    assert tw.einsum("i,jk,i->jk", (50,), (30, 30), (50,)).flops == 2 * 50 + 30 * 30


def test_extents_may_be_symbolic():
    n = tw.var("n")
    assert_computes(tw.einsum("ij,jk,k", (n, 4), (4, n), (n,), sizes={n: 9}), lambda a, b, c: a @ b @ c)


def test_it_composes_on_tensors():
    x = tw.placeholder((5, 7))
    positive = tw.ops.relu(x)
    workload = tw.Workload([x], [tw.ops.einsum("ik,jk->ij", positive, x)])
    assert_computes(workload, lambda x: np.maximum(x, 0) @ x.T)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ij,jk"], "1 to 26 operands"),
        (["ij,jk", (2, 3)], "describe 2 operands, but there are 1"),
        (["ij,jk", (2, 3), (4, 5)], "'j' has the extent 4"),
        (["ii", (1, 3)], "'i' has the extent 3"),
        (["ijk", (2, 3)], "do not fit"),
        (["i", (2, 3)], "do not fit"),
        (["ij->k", (2, 3)], "'k' must stand in an operand"),
        (["ij->ii", (2, 3)], "only once"),
        (["...j->j", (2, 3)], "in the result too"),
        (["i1->i", (2, 3)], "cannot read"),
        (["ij", np.zeros((2, 3))], "takes shapes"),
    ],
)
def test_bad_subscripts_are_refused(arguments, message):
    with pytest.raises(tw.DefinitionError, match=message):
        tw.einsum(*arguments)
