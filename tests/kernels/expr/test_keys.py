import json
from pathlib import Path

import pytest

import tilewright as tw
from tilewright.kernels.expr.keys import structure_key

PINNED = json.loads(Path(__file__).with_name("pinned_keys.json").read_text())


def scaled(name="A", n=8, dtype="float32", factor=2.0, swapped=False, constants=()):
    a, b = tw.placeholder(n, dtype, name), tw.placeholder(n, dtype, name + "'")
    out = tw.compute(n, lambda i: a[i] * factor - b[i], name.lower())
    return tw.Workload([b, a] if swapped else [a, b], [out], name, constants=constants)


@pytest.mark.parametrize("spec", PINNED)
def test_keys_never_change_since_stores_are_searched_by_them(spec):
    workload = tw.workload(spec)
    assert [workload.key, structure_key(workload.describe())] == PINNED[spec]


def test_the_key_is_blind_to_names():
    assert scaled("A").key == scaled("Z").key


def test_a_matmul_has_one_key_however_it_was_written():
    a, b, r = tw.placeholder((4, 6)), tw.placeholder((6, 5)), tw.reduce_axis(6, "r")
    by_hand = tw.Workload([a, b], [tw.compute((4, 5), lambda x, y: tw.sum(a[x, r] * b[r, y], r))])
    assert by_hand.key == tw.workload("matmul:m=4,n=5,k=6").key == tw.einsum("ij,jk", (4, 6), (6, 5)).key


def test_the_key_is_blind_to_example_sizes_and_the_names_of_sizes():
    assert scaled(n=tw.var("n")).with_sizes(n=3).key == scaled(n=tw.var("m")).key != scaled(n=3).key


def test_the_key_is_blind_to_whether_a_subexpression_is_one_object():
    a = tw.placeholder(3)
    shared, repeated = tw.compute(3, lambda i: (x := a[i]) * x), tw.compute(3, lambda i: a[i] * a[i])
    assert tw.Workload([a], [shared]).key == tw.Workload([a], [repeated]).key


def test_a_product_of_sizes_gives_one_key_wherever_its_variables_lie_in_memory():
    def flattened():
        grid = tw.placeholder((tw.var("n"), tw.var("m")))
        flat = tw.ops.reshape(grid, [grid.shape[0] * grid.shape[1]])
        return tw.Workload([grid], [tw.ops.mean(flat)])

    assert len({workload.key for workload in [flattened() for _ in range(12)]}) == 1


def test_shapes_types_numbers_call_order_and_constants_all_count():
    changes = [{}, {"n": 9}, {"dtype": "float64"}, {"factor": 3}, {"swapped": True}, {"constants": [0]}]
    changes += [{"factor": 0.0}, {"factor": -0.0}]
    assert len({scaled(**change).key for change in changes}) == len(changes)


@pytest.mark.parametrize(
    ("first", "second", "alike"),
    [
        ("matmul:m=4,n=5,k=6", "matmul:m=512,n=1,k=64", True),
        ("attention:heads=1,seq=4,dim=4", "attention:heads=2,seq=9,dim=64", True),
        ("conv2d:n=1,c=3,h=9,w=9,f=4,kernel=3,pad=1", "conv2d:n=2,c=8,h=9,w=9,f=4,kernel=7,pad=3,stride=2", True),
        ("matmul:m=4,n=5,k=6", "matmul:m=4,n=5,k=6,dtype=float64", False),
        ("conv2d:n=1,c=4,h=9,w=9,f=4,kernel=3", "conv2d:n=1,c=4,h=9,w=9,f=4,kernel=3,groups=4", False),
    ],
)
def test_the_structure_key_joins_one_computation_at_all_sizes(first, second, alike):
    keys = [structure_key(tw.workload(spec).describe()) for spec in (first, second)]
    assert (keys[0] == keys[1]) == alike
