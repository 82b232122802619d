import math
from random import Random

import pytest

import tilewright as tw
from tests.tasks.search.spaces import five_programs, matmul, proposals, started, tiled
from tilewright.search import (
    LimitUnrolling,
    MutateComputeLocation,
    MutateParallel,
    MutateTileSize,
    MutateUnroll,
    ParallelizeOutermost,
    ReplayFunc,
    ScheduleFn,
    TuneContext,
    VectorizeInnermost,
    default_mutators,
)


def mutants(mutator, sch, threads=1, tries=60):
    TuneContext(sch.mod, mutator_probs={mutator: 1.0}, num_threads=threads).initialize()
    rng = Random(0)
    return [mutator.apply(sch.trace, rng) for _ in range(tries)]


def last_decisions(traces):
    return [list(trace.decisions.values())[-1] for trace in traces]


def loops_of(workload=None, block="matmul"):
    sch = tw.Schedule(workload or matmul(), 0)
    return sch, sch.get_loops(sch.get_block(block))


def test_tile_mutation_keeps_the_product_and_the_innermost_limit():
    sch, _ = loops_of()
    tiled(sch)
    for trace in mutants(MutateTileSize(), sch, tries=200):
        changed = [tile for inst, tile in trace.decisions.items() if tile != sch.trace.decisions[inst]]
        assert len(changed) == 1 and math.prod(changed[0]) == 32 and changed[0][-1] <= 16


def test_four_gives_up_a_two():
    sch, (i, _, _) = loops_of(matmul(4))
    sch.split(i, sch.sample_perfect_tile(i, n=2, decision=[4, 1]))
    assert set(map(tuple, last_decisions(mutants(MutateTileSize(), sch)))) == {(2, 2), (1, 4)}


@pytest.mark.parametrize(("size", "neighbours"), [(6, {3, 12}), (3, {6}), (48, {12})])
def test_a_sampled_tile_steps_to_a_neighbour(size, neighbours):
    sch, (i, _, _) = loops_of()
    sch.split(i, [None, *sch.sample_tile(i, [[3, 6, 12, 48, 96]], decision=[size])])
    assert {tile for (tile,) in last_decisions(mutants(MutateTileSize(), sch))} == neighbours


def test_unroll_mutation_redraws_only_the_unroll_setting():
    sch, (i, _, _) = loops_of()
    sch.split(i, [None, sch.sample_categorical([2, 4], [0.5, 0.5], decision=0)])
    sch.annotate(sch.get_block("matmul"), "unroll", sch.sample_categorical([0, 16, 64, 512], [1, 1, 1, 0], decision=1))
    assert {tuple(trace.decisions.values()) for trace in mutants(MutateUnroll(), sch)} == {(0, 0), (0, 2)}


def test_location_mutation_reaches_every_other_legal_place():
    x = tw.placeholder((8, 8), "float32", name="X")
    y = tw.compute((8, 8), lambda i, j: x[i, j] + 1, name="Y")
    sch = tw.Schedule(tw.Workload([x], [tw.compute((8, 8), lambda i, j: y[i, j] * 2, name="Z")]))
    sch.sample_compute_location(sch.get_block("Y"), decision=0)
    assert set(last_decisions(mutants(MutateComputeLocation(), sch))) == {-2, -1, 1}


@pytest.mark.parametrize(("fused", "threads", "jobs"), [(2, 2, {2, 32}), (1, 2, {8, 32}), (1, 1, {8})])
def test_parallel_mutation_changes_the_number_of_jobs_within_the_limit(fused, threads, jobs):
    sch, (i, _, _) = loops_of()
    outer = sch.split(i, [2, 4, 4])
    sch.parallel(sch.fuse(*outer[:fused]) if fused > 1 else outer[0])
    found = set()
    for trace in mutants(MutateParallel(max_jobs_per_core=16), sch, threads, tries=12):
        again = tw.Schedule(sch.mod)
        trace.apply_to_schedule(again)
        first = again.get_loops(again.get_block("matmul"))[0]
        assert again.stages[-1].marks == {again.get(first): "parallel"}
        found.add(again.extent(first))
    assert found == jobs


@pytest.mark.parametrize("mutator", default_mutators())
def test_a_mutator_with_nothing_to_change_says_so(mutator):
    assert mutants(mutator, loops_of()[0], tries=1) == [None]


@pytest.mark.parametrize(("target", "weights"), [("x86-64-v3", [0.9, 0.03, 0.05, 0.02]), ("cuda:sm_90", [0.9, 0.1])])
def test_the_default_mutators_suit_the_target(target, weights):
    assert list(default_mutators(target).values()) == weights


def test_postprocessors_mark_loops_after_the_searched_part_of_the_trace():
    context = TuneContext(
        matmul(),
        space_generator=ScheduleFn(tiled),
        search_strategy=ReplayFunc(1, 1),
        num_threads=2,
        rand_state=0,
        postprocs=[VectorizeInnermost(), ParallelizeOutermost()],
    )
    context.initialize()
    context.strategy.pre_tuning([])
    (candidate,) = proposals(context)
    assert sorted(candidate.sch.stages[-1].marks.values()) == ["parallel", "vectorized"]
    assert "vectorize" not in str(candidate.sch.trace.simplified(True))


def test_too_much_unrolling_is_rejected():
    def unrolled(sch):
        five_programs(sch)
        sch.unroll(sch.get_loops(sch.get_block("matmul"))[-1])

    kept = proposals(started(ReplayFunc(30, 30), unrolled, postprocs=[LimitUnrolling(4)]))
    assert {candidate.decisions["matmul.k.1"] for candidate in kept} == {1, 2, 4}
