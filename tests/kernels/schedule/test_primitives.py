"""What each primitive does, as printed loops; and that the result still computes the workload."""

from textwrap import dedent

import pytest

import tilewright as tw
from tilewright.kernels.reference.reference import Reference


def layer():
    a, b, k = tw.placeholder((6, 5), name="A"), tw.placeholder((5, 10), name="B"), tw.reduce_axis(5)
    c = tw.compute((6, 10), lambda i, j: tw.sum(a[i, k] * b[k, j], k), "C")
    return tw.Workload([a, b], [tw.compute((6, 10), lambda i, j: tw.maximum(c[i, j], 0), "D")])


def blur():
    a = tw.placeholder(14, name="A")
    b = tw.compute(14, lambda i: a[i] * 2, "B")
    return tw.Workload([a], [tw.compute(12, lambda x: b[x] + b[x + 2], "C")])


def started(workload):
    sch = tw.Schedule(workload)
    block = sch.get_block("C")
    return sch, block, sch.get_loops(block)


def assert_loops(sch, expected):
    assert str(sch) == dedent(expected).strip()
    reference = Reference(sch.mod)
    assert reference.check(tw.build(sch, threads=2)(*reference.inputs)) is None


def test_an_untouched_schedule_has_one_nest_for_each_stage():
    assert_loops(
        tw.Schedule(layer()),
        """
        for i in range(6):
          for j in range(10):
            for k in range(5):
              C[i, j] += A[i, k] * B[k, j]
        for i in range(6):
          for j in range(10):
            D[i, j] = max(C[i, j], 0)
        """,
    )


def test_each_imperfect_split_is_guarded():
    sch, _, (x,) = started(tw.Workload([], [tw.compute(12, lambda x: 1.5, "C")]))
    _, _, inner = sch.split(x, [None, 1, 5])
    sch.split(inner, [2, None])
    assert_loops(
        sch,
        """
        for x0 in range(3):
          for x1 in range(1):
            for x2.outer in range(2):
              for x2.inner in range(3):
                if x2.outer * 3 + x2.inner < 5 and x0 * 5 + x2.outer * 3 + x2.inner < 12:
                  C[x0 * 5 + x2.outer * 3 + x2.inner] = 1.5
        """,
    )


def test_fuse_reorder_and_the_marks():
    sch, _, (i, j, k) = started(layer())
    sch.reorder(k, j)
    sch.bind(i, "blockIdx.x")
    sch.unroll(k)
    sch.vectorize(j)
    sch.parallel(sch.fuse(*sch.get_loops(sch.get_block("D"))))
    assert_loops(
        sch,
        """
        for i in thread(6, "blockIdx.x"):
          for k in unrolled(5):
            for j in vectorized(10):
              C[i, j] += A[i, k] * B[k, j]
        for i.j.fused in parallel(60):
          D[i.j.fused // 10, i.j.fused % 10] = max(C[i.j.fused // 10, i.j.fused % 10], 0)
        """,
    )


def test_compute_at_makes_only_what_an_iteration_needs():
    sch, _, (x,) = started(blur())
    sch.compute_at(sch.get_block("B"), sch.split(x, [None, 4])[0])
    assert_loops(
        sch,
        """
        for x.outer in range(3):
          # B[6]
          for i in range(6):
            B[i + x.outer * 4] = A[i + x.outer * 4] * 2
          for x.inner in range(4):
            C[x.outer * 4 + x.inner] = B[x.outer * 4 + x.inner] + B[x.outer * 4 + x.inner + 2]
        """,
    )


def test_compute_inline_substitutes_and_compute_root_undoes_it():
    sch = tw.Schedule(blur())
    untouched = str(sch)
    sch.compute_inline(sch.get_block("B"))
    assert_loops(
        sch,
        """
        for x in range(12):
          C[x] = A[x] * 2 + A[x + 2] * 2
        """,
    )
    sch.compute_root(sch.get_block("B"))
    assert str(sch) == untouched


def test_reverse_compute_at_follows_the_fresh_tile():
    sch, _, (i, _, _) = started(layer())
    sch.reverse_compute_at(sch.get_block("D"), i)
    assert_loops(
        sch,
        """
        for i in range(6):
          for j in range(10):
            for k in range(5):
              C[i, j] += A[i, k] * B[k, j]
          # D[1, 10]
          for D.i in range(1):
            for j in range(10):
              D[i, j] = max(C[i, j], 0)
        """,
    )


def test_reverse_compute_inline_makes_an_epilogue():
    sch = tw.Schedule(layer())
    sch.reverse_compute_inline(sch.get_block("D"))
    assert_loops(
        sch,
        """
        for i in range(6):
          for j in range(10):
            for k in range(5):
              C[i, j] += A[i, k] * B[k, j]
            D[i, j] = max(C[i, j], 0)  # as each element is finished
        """,
    )


def test_caches_for_reads_and_writes():
    sch, block, (x,) = started(blur())
    outer, _ = sch.split(x, [None, 4])
    sch.compute_at(sch.cache_read(block, "B", "shared"), outer)
    sch.reverse_compute_at(sch.cache_write(block, "local"), outer)
    assert_loops(
        sch,
        """
        for i in range(14):
          B[i] = A[i] * 2
        for x.outer in range(3):
          # B.shared[6]
          for ax0 in range(6):
            B.shared[ax0 + x.outer * 4] = B[ax0 + x.outer * 4]
          for x.inner in range(4):
            C.local[x.outer * 4 + x.inner] = B.shared[x.outer * 4 + x.inner] + B.shared[x.outer * 4 + x.inner + 2]
          # C[4]
          for x in range(4):
            C[x + x.outer * 4] = C.local[x + x.outer * 4]
        """,
    )


def test_packing_follows_the_loop_order_and_fills_with_zeros():
    sch, block, (i, j, k) = started(layer())
    outer, inner = sch.split(j, [None, 4])
    sch.reorder(outer, i, k, inner)
    sch.cache_read(block, "B", pack=True)
    assert_loops(
        sch,
        """
        for j.outer in range(3):
          for k in range(5):
            for j.inner in range(4):
              B.packed[j.outer, k, j.inner] = where(j.outer * 4 + j.inner < 10, B[k, j.outer * 4 + j.inner], 0)
        for j.outer in range(3):
          for i in range(6):
            for k in range(5):
              for j.inner in range(4):
                if j.outer * 4 + j.inner < 10:
                  C[i, j.outer * 4 + j.inner] += A[i, k] * B.packed[j.outer, k, j.inner]
        for i in range(6):
          for j in range(10):
            D[i, j] = max(C[i, j], 0)
        """,
    )


def test_rfactor_pads_the_partial_results_with_the_identity():
    a, k = tw.placeholder(10, name="A"), tw.reduce_axis(10)
    sch, _, (loop,) = started(tw.Workload([a], [tw.compute((), lambda: tw.max(a[k] - 2, k), "C")]))
    sch.rfactor(sch.split(loop, [None, 4])[1])
    assert_loops(
        sch,
        """
        for k.inner in range(4):
          for k.outer in range(3):
            C.rf[k.inner] = max(C.rf[k.inner], where(k.outer * 4 + k.inner < 10, A[k.outer * 4 + k.inner] - 2, -inf))
        for k.inner in range(4):
          C[()] = max(C[()], C.rf[k.inner])
        """,
    )


def test_decompose_reduction_and_prefetch():
    sch, block, (i, j, _) = started(layer())
    sch.decompose_reduction(block, j)
    sch.prefetch(block, "A", i, 2)
    assert_loops(
        sch,
        """
        for i in range(6):
          start sum C
          for j in range(10):
            for k in range(5):
              prefetch A at i + 2
              C[i, j] += A[i, k] * B[k, j]
        for i in range(6):
          for j in range(10):
            D[i, j] = max(C[i, j], 0)
        """,
    )


def test_a_prefetch_of_a_stage_that_has_since_moved_into_a_cache_does_nothing():
    a, k = tw.placeholder((6, 6), name="A"), tw.reduce_axis(6)
    b = tw.compute((6, 6), lambda i, j: a[i, j] * 2, "B")
    sch, block, (x, _) = started(tw.Workload([a], [tw.compute(6, lambda x: tw.sum(b[x, k] * a[k, x], k), "C")]))
    sch.prefetch(block, "B", x)
    sch.compute_at(cache := sch.cache_read(block, "B"), x)
    sch.compute_at(sch.get_block("B"), sch.get_loops(cache)[1])
    reference = Reference(sch.mod)
    assert reference.check(tw.build(sch)(*reference.inputs)) is None


def test_a_refusal_shows_the_nest_and_a_way_out():
    sch, _, (_, _, k) = started(layer())
    with pytest.raises(tw.ScheduleError) as refused:
        sch.parallel(k)
    assert (
        str(refused.value)
        == dedent("""
        cannot parallelize loop k of stage C: it runs over a reduction axis, so threads would race on C[i, j].

            for i in range(6):
              for j in range(10):
                for k in range(5):    <-- here
                  C[i, j] += A[i, k] * B[k, j]

        Parallelize a spatial loop (i, j), or call rfactor(k) to give each thread its own partial result.
        """).strip()
    )
