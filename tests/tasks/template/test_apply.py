import pytest

import tilewright as tw
from tilewright.template import AnnotateEntity, ConfigSpace, InstantiationError, ReorderEntity, SplitEntity


@pytest.fixture
def scheduled():
    """A schedule of B[i, j, k] over 10 x 4 x 8 and the stage A that it reads, with B's block and loops."""
    X = tw.placeholder((10, 4, 8), name="X")
    A = tw.compute(X.shape, lambda i, j, k: X[i, j, k] + 1, name="A")
    B = tw.compute(X.shape, lambda i, j, k: A[i, j, k] * 2, name="B")
    sch = tw.Schedule(tw.Workload([X], [B]))
    block = sch.get_block("B")
    return sch, block, sch.get_loops(block)


def nest(sch, block):
    stage = sch.get(block)
    return [(loop.name, loop.extent, stage.marks.get(sch.get(loop))) for loop in sch.get_loops(block)]


def test_a_split_ignores_its_first_size_and_returns_loops_outermost_first(scheduled):
    sch, block, (i, _, _) = scheduled

    loops = SplitEntity([99, 2, 3]).apply(sch, block, i)

    assert [(loop.name, loop.extent) for loop in loops] == [("i.outer", 2), ("i.inner.outer", 2), ("i.inner.inner", 3)]
    assert SplitEntity([-1]).apply(sch, block, loops[0]) == loops[:1]


def test_a_tensor_and_its_axes_may_stand_for_the_block_and_its_loops(scheduled):
    sch, block, _ = scheduled
    B = sch.mod.outputs[0]

    SplitEntity([-1, 4]).apply(sch, B, B.axes[2])

    assert [extent for _, extent, _ in nest(sch, block)] == [10, 4, 2, 4]
    with pytest.raises(ValueError, match="not a loop of B"):
        SplitEntity([-1, 2]).apply(sch, "B", B.axes[2])


def test_a_reorder_skips_positions_past_its_axes(scheduled):
    sch, block, (i, j, k) = scheduled

    assert ReorderEntity([2, 3, 0, 1]).apply(sch, block, [i, j, k]) == [k, i, j]
    assert [name for name, _, _ in nest(sch, block)] == ["k", "i", "j"]


def test_annotations_mark_their_loops(scheduled):
    sch, block, loops = scheduled

    assert AnnotateEntity(["none", "unroll", "vec"]).apply(sch, block, loops, max_unroll=4, vec_size=[8]) == loops
    assert nest(sch, block) == [("i", 10, None), ("j", 4, "unrolled"), ("k", 8, "vectorized")]


def test_fuse_merges_into_the_next_slot_of_a_new_list(scheduled):
    sch, block, loops = scheduled
    given = list(loops)

    returned = AnnotateEntity(["fuse", "blockIdx.x", "threadIdx.x"]).apply(sch, block, given)

    assert (given, returned[1].name) == (loops, "i.j.fused")
    assert nest(sch, block) == [("i.j.fused", 40, "blockIdx.x"), ("k", 8, "threadIdx.x")]


@pytest.mark.parametrize("anns", [["unroll", "none", "fuse"], ["unroll", "parallel", "none"]])
def test_a_last_fuse_or_an_unknown_word_changes_nothing(scheduled, anns):
    sch, block, loops = scheduled

    with pytest.raises(RuntimeError):
        AnnotateEntity(anns).apply(sch, block, loops)

    assert not sch.get(block).marks


def test_broken_limits_are_reported_to_the_config_and_the_rest_carries_on(scheduled):
    sch, block, loops = scheduled
    cfg = ConfigSpace()

    AnnotateEntity(["unroll", "vec", "unroll"]).apply(sch, block, loops, [10, 4, 8], 8, [8, 16], cfg)

    assert [error.split(":")[0] for error in cfg.errors] == [
        "cannot unroll 10 iterations",
        "cannot vectorize 4 iterations",
    ]
    assert nest(sch, block)[-1] == ("k", 8, "unrolled")


def test_a_broken_limit_raises_without_a_config(scheduled):
    with pytest.raises(InstantiationError, match="max_unroll"):
        AnnotateEntity(["unroll"]).apply(*scheduled, max_unroll=8)


def test_anchors_place_their_sources(scheduled):
    sch, block, loops = scheduled
    A = sch.stages[1].tensor

    AnnotateEntity([1]).apply(sch, block, loops, source=[[A]])

    assert sch.stages[1].at is sch.get(loops[1])
