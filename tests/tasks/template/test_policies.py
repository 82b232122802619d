"""Each policy against a plain enumeration of what it promises."""

import itertools
import math

import numpy as np
import pytest

import tilewright as tw
from tilewright.template import ConfigSpace


def values(method, *arguments, **keywords):
    cfg = ConfigSpace()
    getattr(cfg, f"define_{method}")("knob", *arguments, **keywords)
    return [entity.value for entity in cfg.space_map["knob"]]


def handles(count):
    return [ConfigSpace.axis(extent) for extent in range(2, count + 2)]


@pytest.mark.parametrize("no_tail", [None, False, True])
@pytest.mark.parametrize("policy", ["factors", "power2", "verbose"])
@pytest.mark.parametrize(("extent", "outputs", "limit"), [(1, 2, 9), (36, 4, 9), (45, 3, 99), (17, 3, 99), (8, 1, 0)])
def test_splits_are_ascending_from_the_innermost_size(extent, outputs, limit, policy, no_tail):
    tests = {"factors": lambda f: extent % f == 0, "power2": lambda f: f & (f - 1) == 0}
    pool = [
        f for f in range(1, min(extent, limit) + 1) if any(t(f) for p, t in tests.items() if policy in (p, "verbose"))
    ]
    exact = policy == "factors" if no_tail is None else no_tail
    inner = [sizes for sizes in itertools.product(pool, repeat=outputs - 1) if math.prod(sizes) <= extent]
    expected = [[-1, *reversed(sizes)] for sizes in inner if not exact or extent % math.prod(sizes) == 0]
    keywords = {"num_outputs": outputs, "max_factor": limit, "no_tail": no_tail}

    assert values("split", extent, policy, **keywords) == expected
    kept = expected[::3]
    assert values("split", extent, policy, filter=lambda entity: entity.size in kept, **keywords) == kept


def test_listed_splits_are_taken_as_they_are():
    listed = [[3, 5], [-1, 100], [3, 5], [2, 1]]

    assert values("split", 8, "candidate", candidate=listed, max_factor=1) == listed
    assert values("split", 8, "candidate", candidate=listed, filter=lambda e: e.size[1] > 1) == listed[:3]


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"num_outputs": 0},
        {"policy": "candidate", "candidate": [[2, 4]], "num_outputs": 3},
        {"policy": "candidate", "candidate": [[2, 4], [8]]},
    ],
)
def test_a_missing_or_contradictory_number_of_outputs_is_refused(keywords):
    with pytest.raises(ValueError, match="num_outputs"):
        values("split", 8, **keywords)


def test_extents_come_from_numpy_integers_axes_and_loops():
    sch = tw.Schedule(tw.workload("row_sum:rows=3,cols=10"))
    _, loop = sch.get_loops(sch.get_block(sch.mod.outputs[0].name))

    for source in (np.int32(10), tw.reduce_axis(10), sch.mod.outputs[0].reduce_axes[0], loop, ConfigSpace.axis(loop)):
        assert values("split", source, num_outputs=2) == [[-1, 1], [-1, 2], [-1, 5], [-1, 10]]


def test_an_unknown_extent_can_only_be_split_by_candidates():
    outer, _ = ConfigSpace().define_split("first", 8, num_outputs=2)

    for axis in (outer, tw.reduce_axis(tw.var("n")), tw.var("n")):
        with pytest.raises(ValueError, match=r"extent .* unknown"):
            values("split", axis, num_outputs=2)
        assert values("split", axis, "candidate", candidate=[[-1, 4]]) == [[-1, 4]]


@pytest.mark.parametrize("source", [0, 2.5, "i", True])
def test_what_is_no_axis_is_refused(source):
    with pytest.raises(ValueError, match="axis"):
        ConfigSpace.axis(source)


def test_reorders_are_lexicographic():
    assert values("reorder", handles(3), "identity") == [[0, 1, 2]]
    assert values("reorder", handles(5), "all") == [list(order) for order in itertools.permutations(range(5))]
    assert values("reorder", handles(4), "interval_all", interval=(1, 3)) == [[0, 1, 2, 3], [0, 2, 1, 3]]


def test_reorder_candidates_may_be_handles_or_the_axes_that_they_were_made_from():
    i, j, k = (tw.reduce_axis(4, name) for name in "ijk")
    wrapped = [ConfigSpace.axis(axis) for axis in (i, j, k)]

    for axes, listed in itertools.product([[i, j, k], wrapped], repeat=2):
        assert values("reorder", axes, "candidate", candidate=[listed[::-1], listed[1:]]) == [[2, 1, 0], [1, 2]]
    with pytest.raises(ValueError, match="not among"):
        values("reorder", [i, j], "candidate", candidate=[[k, i]])


def test_handles_of_equal_extent_stay_distinct():
    first = ConfigSpace.axis(4)
    axes = [first, ConfigSpace.axis(4), ConfigSpace.axis(first)]

    assert values("reorder", axes, "candidate", candidate=[axes[::-1]]) == [[2, 1, 0]]


@pytest.mark.parametrize(
    ("policy", "expected"), [("interleave", [0, 3, 1, 4, 6, 2, 5, 7]), ("interleave_cuda", [0, 3, 1, 4, 6, 7, 2, 5])]
)
def test_interleaving_merges_the_chains(policy, expected):
    axes = [tw.reduce_axis(2) for _ in range(8)]

    assert values("reorder", axes, policy, spatial=[axes[:3], axes[3:6]], reduce=[axes[6:]]) == [expected]


@pytest.mark.parametrize("policy", ["unroll", "try_vec", "try_unroll_vec", "vec_unroll", "none_try_vec_vec"])
@pytest.mark.parametrize("count", [0, 1, 4])
def test_annotations_vectorize_at_most_one_axis(policy, count):
    words = policy.replace("try", "none").split("_")
    expected = [list(anns) for anns in itertools.product(words, repeat=count) if anns.count("vec") < 2]

    assert values("annotate", handles(count), policy) == expected


def test_gpu_policies_bind_the_longest_tail_that_fits():
    two_ranks = ["blockIdx.y", "blockIdx.x", "threadIdx.y", "threadIdx.x"]

    assert values("annotate", handles(5), "bind_gpu") == [["fuse", *two_ranks]]
    assert values("annotate", handles(5), "bind_gpu_virtual") == [
        ["fuse"] * 2 + ["blockIdx.x", "vthread", "threadIdx.x"]
    ]
    assert values("annotate", handles(12), "bind_gpu_virtual")[0][2:4] == ["fuse", "blockIdx.z"]
    with pytest.raises(RuntimeError, match="at least 3 axes"):
        values("annotate", handles(2), "bind_gpu_virtual")


def test_cache_anchors_are_rising_positions():
    expected = [list(anchors) for anchors in itertools.combinations(range(6), 3)]

    assert values("annotate", handles(6), "locate_cache", num_anchor=3) == expected


@pytest.mark.parametrize(("method", "axes"), [("split", 8), ("reorder", [8]), ("annotate", [8])])
def test_an_unknown_policy_is_a_runtime_error(method, axes):
    with pytest.raises(RuntimeError, match="unknown"):
        values(method, axes, "sideways", **({"num_outputs": 2} if method == "split" else {}))
