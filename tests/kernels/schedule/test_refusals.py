"""One case for each refusal. The last statement of a case must be refused, and must leave the program as it was."""

import pytest

import tilewright as tw


def names():
    """A schedule of P = 2A, C = P @ B, D = relu(C) and E = D reversed, with handles to its blocks and loops."""
    n, k = tw.var("n"), tw.reduce_axis(8)
    a, b = tw.placeholder((n, 8), name="A"), tw.placeholder((8, 12), name="B")
    p = tw.compute((n, 8), lambda r, s: 2 * a[r, s], "P")
    c = tw.compute((n, 12), lambda i, j: tw.sum(p[i, k] * b[k, j], k), "C")
    d = tw.compute((n, 12), lambda x, y: tw.maximum(c[x, y], 0), "D")
    e = tw.compute((n, 12), lambda u, v: d[u, 11 - v] + tw.where(v < 8, b[v, 0], 0), "E")
    sch = tw.Schedule(tw.Workload([a, b], [e]))
    blocks = {name: sch.get_block(name) for name in "APCDE"}
    loops = {loop.name: loop for name in "PCDE" for loop in sch.get_loops(blocks[name])}
    methods = {name: getattr(sch, name) for name in dir(sch) if not name.startswith("_")}
    return sch, {**methods, **blocks, **loops, "foreign": tw.Schedule(sch.mod).get_block("C")}


REFUSALS = {
    "get_block('Q')": "The stages are A, P",
    "get_loops(A)": "it is an input",
    "get_loops(j)": "expected a block",
    "get_loops(foreign)": "belongs to another schedule",
    "compute_inline(P); get_loops(P)": "it is inlined",
    "split(j, 4)": "is no list",
    "split(j, [None, None])": "make no sense",
    "split(j, [None, 0])": "make no sense",
    "split(j, [None, 2.5])": "expected an integer",
    "split(j, [2, 5])": "cover 10 iterations, but it has 12",
    "split(i, [4, 4])": "Make one factor None",
    "split(j, [None, 4]); unroll(j)": "split, fused or factored away",
    "vectorize(j); split(j, [None, 4])": "already vectorized",
    "fuse()": "at least one loop",
    "fuse(j, i)": "not neighbours",
    "fuse(i, y)": "not neighbours",
    "fuse(j, k)": "one of the loops reduces",
    "compute_at(P, i); fuse(i, j)": "stage P is placed between",
    "reorder(i, y)": "another stage",
    "reorder(j, j)": "listed twice",
    "vectorize(j); vectorize(k)": "loop j is vectorized already",
    "compute_at(P, j); vectorize(j)": "inside a vectorized loop",
    "unroll(i)": "is symbolic",
    "unroll(split(i, [None, 5000])[1])": "5000 copies",
    "parallel(k)": "threads would race",
    "parallel(i); parallel(j)": "cannot nest",
    "parallel(i); parallel(s); compute_at(P, i)": "threads inside a parallel loop",
    "bind(i, 'warp')": "is no thread",
    "bind(i, 'threadIdx.x'); bind(j, 'threadIdx.x')": "another of its loops is bound",
    "bind(k, 'blockIdx.x')": "only the threads of one block",
    "compute_at(E, i)": "it is an output",
    "compute_at(P, x)": "It can be computed at the root, or at: i, j, k",
    "compute_at(C, j)": "inside itself",
    "compute_at(D, i)": "stage E reads D outside loop i",
    "compute_at(C, u)": "stage D reads C outside loop u",
    "reverse_compute_at(D, k)": "unfinished inside the reduction loop k",
    "reverse_compute_at(E, x)": "element for element",
    "compute_at(P, i); reverse_compute_at(C, r)": "inside itself",
    "compute_at(D, u); compute_at(C, x); reverse_compute_at(D, i)": "inside itself",
    "a, b = split(j, [None, 4]); reorder(b, a); reverse_compute_at(D, b)": "dense box",
    "compute_inline(C)": "it is a reduction",
    "compute_inline(E)": "it is an output",
    "compute_at(C, x); compute_inline(D)": "stage C runs inside its loops",
    "reverse_compute_inline(E)": "element for element",
    "cache_read(C, 'A')": "does not read one tensor 'A'",
    "cache_read(C, 'B', 'texture')": "is no scope",
    "cache_read(C, 'B', pack=True, access=1)": "names none of them",
    "cache_read(E, 'B', pack=True)": "only under a tw.where",
    "reverse_compute_inline(D); cache_write(C)": "stage D runs inside its loops",
    "rfactor(j)": "does not reduce",
    "rfactor(k, 3)": "no dimension 3",
    "compute_at(P, i); rfactor(k)": "stage P runs inside its loops",
    "decompose_reduction(D, x)": "no loop of a reduction",
    "reorder(k, j); decompose_reduction(C, j)": "start afresh inside loop k",
    "prefetch(C, 'B', x)": "not around C",
    "annotate(C, 'fast', 1)": "is no hint",
    "sample_perfect_tile(i, 2)": "its extent is symbolic",
    "sample_compute_location(A)": "it is an input",
}


@pytest.mark.parametrize("calls", REFUSALS)
def test_an_illegal_call_is_refused_and_changes_nothing(calls):
    sch, namespace = names()
    legal, _, illegal = calls.rpartition("; ")
    exec(legal, namespace)
    before = sch.fingerprint()

    with pytest.raises(tw.ScheduleError) as refused:
        exec(illegal, namespace)

    assert REFUSALS[calls] in str(refused.value)
    assert refused.value.remedy or "expected" in refused.value.cause or calls == "fuse()"
    assert sch.fingerprint() == before or calls.startswith("unroll(split")
