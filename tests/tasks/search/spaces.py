"""Small spaces with known answers, and a way to drive a strategy over them without measuring."""

import math

import tilewright as tw
from tilewright.search import MemoryDatabase, RoundRobin, RunnerResult, ScheduleFn, TuneContext

RESULT = RunnerResult([0.11, 0.41, 0.54], None)


def matmul(n=32):
    a, b, k = (
        tw.placeholder((n, n), "float32", name="A"),
        tw.placeholder((n, n), "float32", name="B"),
        tw.reduce_axis(n, name="k"),
    )
    return tw.Workload([a, b], [tw.compute((n, n), lambda i, j: tw.sum(a[i, k] * b[k, j], axis=k), name="matmul")])


def tiled(sch):
    """55 x 55 x 5 programs."""
    i, j, k = sch.get_loops(sch.get_block("matmul"))
    i0, i1, i2, i3 = sch.split(i, sch.sample_perfect_tile(i, n=4))
    j0, j1, j2, j3 = sch.split(j, sch.sample_perfect_tile(j, n=4))
    k0, k1 = sch.split(k, sch.sample_perfect_tile(k, n=2))
    sch.reorder(i0, j0, i1, j1, k0, i2, j2, k1, i3, j3)


def five_programs(sch):
    _, _, k = sch.get_loops(sch.get_block("matmul"))
    sch.split(k, sch.sample_perfect_tile(k, n=2))


def branching(sch):
    """12 x 12 x (1 + 12) programs. `depth` exists only if `split_k`."""
    i, j, k = sch.get_loops(sch.get_block("matmul"))
    sizes = range(2, 14)
    sch.split(i, [None, sch.choose("rows", sizes, default=4, ordered=True)])
    sch.split(j, [None, sch.choose("columns", sizes, default=4, ordered=True)])
    if sch.choose("split_k", (False, True)):
        sch.split(k, [None, sch.choose("depth", sizes, default=4, ordered=True)])


def bowl(candidate):
    """A time for each point of `branching`, which is 1 at rows 9, columns 6 and depth 7, and more elsewhere."""
    d = candidate.decisions
    gaps = [d["rows"] / 9, d["columns"] / 6, d.get("depth", 3) / 7]
    return RunnerResult([1 + sum(abs(math.log(gap)) for gap in gaps) / 4], None)


def started(strategy, space=tiled, *, database=None, cost_model=None, rand_state=1, **options):
    context = TuneContext(
        matmul(),
        space_generator=ScheduleFn(space),
        search_strategy=strategy,
        rand_state=rand_state,
        num_threads=1,
        **options,
    )
    RoundRobin([context], None, None, MemoryDatabase() if database is None else database, cost_model).start()
    return context


def batches(context, answer=lambda candidate: RESULT):
    strategy = context.search_strategy
    while (batch := strategy.generate_measure_candidates()) is not None:
        results = [answer(candidate) for candidate in batch]
        strategy.notify_runner_results(context, batch, results)
        if context.cost_model is not None:
            context.cost_model.update(context, batch, results)
        yield batch


def proposals(context, answer=lambda candidate: RESULT):
    return [candidate for batch in batches(context, answer) for candidate in batch]


def fingerprints(candidates):
    return [candidate.fingerprint for candidate in candidates]
