import json
import pickle
from random import Random

import pytest

import tilewright as tw
from tests.kernels.fuzz.graphs import random_workload
from tilewright.kernels.expr.printing import format_definition

SAVED = (
    '{"version":1,"name":"row_max","size_vars":["n"],"sizes":{"n":9},"tensors":['
    '{"name":"A","dtype":"float32","shape":[[1,[2,0]],4]},'
    '{"name":"B","dtype":"float32","shape":[[0,[1,0]]],"axes":["i","k"],"reducer":"max","reduce_shape":[4],"nodes":['
    '["axis","int64",0],["size","int64",0],["+","int64",null,0,1],["axis","int64",1],["read","float32",0,2,3],'
    '["const","float32","-inf"],["max","float32",null,4,5]]}],"inputs":[0],"outputs":[1],"constants":[0]}'
)


def row_max():
    n, k = tw.var("n"), tw.reduce_axis(4)
    a = tw.placeholder((2 * n + 1, 4), name="A")
    b = tw.compute(n, lambda i: tw.max(tw.maximum(a[i + n, k], float("-inf")), k), "B")
    return tw.Workload([a], [b], "row_max", constants=[a], sizes={"n": 9})


def test_the_first_format_is_still_written_and_read():
    assert row_max().to_json() == SAVED
    assert tw.Workload.from_json(SAVED).key == row_max().key


def test_random_workloads_come_back_unchanged():
    for seed in range(100):
        workload = random_workload(Random(seed))
        copy = pickle.loads(pickle.dumps(workload))
        assert copy.to_json() == workload.to_json()
        assert list(map(copy.shape_of, copy.tensors)) == list(map(workload.shape_of, workload.tensors))
        assert [format_definition(t) for t in copy.outputs] == [format_definition(t) for t in workload.outputs]


def test_shared_subexpressions_are_saved_once():
    a = tw.placeholder(3)

    def squared_often(i):
        x = a[i]
        for _ in range(60):
            x = x * x
        return x

    copy = tw.Workload.from_json(tw.Workload([a], [tw.compute(3, squared_often)]).to_json())
    assert copy.outputs[0].body.left is copy.outputs[0].body.right
    assert copy.flops == 3 * 60


def test_a_newer_format_asks_for_an_upgrade():
    with pytest.raises(tw.InputError, match="upgrade"):
        tw.Workload.from_json(SAVED.replace('"version":1', '"version":2'))


def test_an_edited_workload_cannot_read_out_of_bounds():
    with pytest.raises(tw.DefinitionError, match="out of bounds"):
        tw.Workload.from_json(SAVED.replace('"reduce_shape":[4]', '"reduce_shape":[5]'))


def test_damaged_text_gives_a_workload_or_a_clear_error():
    rng, refused = Random(0), 0
    for _ in range(1500):
        data = holder = json.loads(SAVED)
        place = rng.choice([*data, *["tensors"] * 20])
        while isinstance(holder[place], list | dict) and holder[place] and rng.random() < 0.9:
            holder = holder[place]
            place = rng.choice(
                list(holder) + ["nodes"] * 5 * ("nodes" in holder) if isinstance(holder, dict) else range(len(holder))
            )
        holder[place] = rng.choice([None, -1, 0, 2, 10**30, 1.5, "", "exp", "<", "int8", "bool", [], [[]], {}, True])
        try:
            tw.Schedule(tw.Workload.from_json(json.dumps(data)))
        except tw.InputError:
            refused += 1
    assert refused > 1000


@pytest.mark.parametrize("text", ["", "[", "null", "[" * 100_000, SAVED[:-20]], ids=lambda text: text[:8])
def test_text_that_is_no_workload_is_refused(text):
    with pytest.raises(tw.InputError, match="not a saved workload"):
        tw.Workload.from_json(text)
