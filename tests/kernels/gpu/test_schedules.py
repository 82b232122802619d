"""Schedules that a user writes for a GPU, and what the emulator catches in their PTX."""

import re
from dataclasses import replace

import pytest

import tilewright as tw
from tests.kernels.gpu.emulator.memory import Fault
from tests.kernels.gpu.harness import HOPPER, assert_matches_numpy, emulate
from tilewright.kernels.backends.compile import compile_schedule
from tilewright.kernels.backends.derive import default_schedule
from tilewright.kernels.backends.gpu.plan import Plan
from tilewright.kernels.reference.reference import Reference
from tilewright.template import ConfigSpace


def tiled_product(depth=22, **hints):
    """Two levels of caches for each operand and one for the result, under virtual threads."""
    sch = tw.Schedule(tw.workload(f"matmul:m=37,n=40,k={depth}"))
    block = sch.get_block("matmul")
    copy = sch.cache_write(block, "local")
    shared = [sch.cache_read(block, position, "shared") for position in (0, 1)]
    local = [sch.cache_read(block, cache, "local") for cache in shared]
    i, j, k = sch.get_loops(block)
    rows, columns, (k_outer, k_inner) = (
        sch.split(i, [None, 2, 4, 2]),
        sch.split(j, [None, 2, 4, 2]),
        sch.split(k, [None, 4]),
    )
    levels = [loop for pair in zip(rows, columns, strict=True) for loop in pair]
    sch.reorder(*levels[:6], k_outer, k_inner, *levels[6:])
    for loop, axis in zip(
        levels, ["blockIdx.y", "blockIdx.x", "vthread", "vthread", "threadIdx.y", "threadIdx.x"], strict=False
    ):
        sch.bind(loop, axis)
    sch.reverse_compute_at(copy, levels[5])
    for near, far in zip(local, shared, strict=True):
        sch.compute_at(near, k_inner)
        sch.compute_at(far, k_outer)
        for key, value in hints.items():
            sch.annotate(far, key, value)
    return sch


def shared_bytes(ptx):
    return sum(map(int, re.findall(r"\.shared .*\[(\d+)\];", ptx)))


def row_sums(*bindings, dtype="float32", rows=5, columns=203):
    """The reduction is split once for each `(axis, extent)`."""
    sch = tw.Schedule(tw.workload(f"row_sum:rows={rows},cols={columns},dtype={dtype}"))
    i, k = sch.get_loops(sch.get_block("row_sum"))
    sch.bind(i, "blockIdx.x")
    for loop, (axis, _) in zip(sch.split(k, [None, *(n for _, n in bindings)])[1:], bindings, strict=True):
        sch.bind(loop, axis)
    return sch


@pytest.mark.parametrize(
    ("hints", "elements"), [({}, 2 * 16 * 4), ({"pad": 1}, 16 * 5 + 4 * 17), ({"double_buffer": 1}, 4 * 16 * 4)]
)
def test_a_shared_cache_holds_the_tile_of_the_whole_block(hints, elements):
    assert shared_bytes(assert_matches_numpy(tiled_product(**hints))) == 4 * elements


@pytest.mark.parametrize("k", [4, 8, 9])
def test_double_buffering_of_one_step_or_a_few(k):
    assert_matches_numpy(tiled_product(k, double_buffer=1))


def test_the_same_schedule_runs_on_a_cpu():
    schedule = tiled_product(double_buffer=1, pad=1)
    reference = Reference(schedule.mod)

    assert reference.check(tw.build(schedule)(*reference.inputs)) is None


@pytest.mark.parametrize(
    ("bindings", "dtype", "shuffles", "barriers"),
    [
        ([("threadIdx.x", 32)], "float32", 5, 0),
        ([("threadIdx.x", 96)], "float64", 10, 1),
        ([("threadIdx.x", 7)], "int32", 0, 1),
        ([("threadIdx.y", 8), ("threadIdx.x", 12)], "int8", 2, 1),
    ],
)
def test_threads_combine_by_shuffles_where_warps_are_whole(bindings, dtype, shuffles, barriers):
    ptx = assert_matches_numpy(row_sums(*bindings, dtype=dtype))

    assert (ptx.count("shfl.sync"), ptx.count("bar.sync")) == (shuffles, barriers)


def test_a_guarded_read_keeps_off_what_another_block_writes():
    x = tw.placeholder((6, 3), name="X")
    doubled = tw.compute(x.shape, lambda i, j: 2 * x[i, j], name="doubled")
    sch = tw.Schedule(tw.Workload([x], [doubled, tw.compute(x.shape, lambda i, j: doubled[i, j] + 1, name="Y")]))
    i, j = sch.get_loops(sch.get_block("doubled"))
    sch.split(j, [None, 4])
    sch.bind(i, "blockIdx.x")
    sch.reverse_compute_at(sch.get_block("Y"), i)

    assert_matches_numpy(sch)


def test_an_unscheduled_stage_gets_a_thread_for_each_element():
    ptx = assert_matches_numpy(tw.Schedule(tw.workload("matmul:m=20,n=30,k=4")))

    ((_, grid, block, _),) = Plan.of(ptx.encode()).run.calls
    assert (grid, block) == ([5, 1, 1], [128, 1, 1])


@pytest.mark.parametrize(("policy", "parts"), [("bind_gpu", 2), ("bind_gpu_virtual", 3)])
def test_the_template_policies_make_a_kernel(policy, parts):
    sch, cfg = tw.Schedule(tw.workload("matmul:m=24,n=20,k=6")), ConfigSpace()
    block = sch.get_block("matmul")
    i, j, k = sch.get_loops(block)
    rows, columns = (sch.split(loop, [None, *[2] * parts]) for loop in (i, j))
    loops = [*rows, *columns, k]
    cfg.define_reorder("order", loops, "interleave_cuda", spatial=[rows, columns], reduce=[[k]])
    ordered = cfg["order"].apply(sch, block, loops)
    cfg.define_annotate("bind", ordered[:-3], policy)
    cfg["bind"].apply(sch, block, ordered[:-3])

    assert Plan.of(assert_matches_numpy(sch).encode()).run.calls[0].block == [2, 2, 1]


@pytest.mark.parametrize(
    "schedule",
    [
        tiled_product,
        lambda: tiled_product(double_buffer=1),
        lambda: default_schedule(tw.workload("softmax:rows=2,cols=1000"), HOPPER, 1),
        lambda: default_schedule(tw.workload("transpose:rows=33,cols=40"), HOPPER, 1),
    ],
    ids=["cached", "double buffered", "softmax", "transpose"],
)
def test_removing_any_barrier_is_caught(schedule):
    schedule = schedule()
    compiled, inputs = compile_schedule(schedule, HOPPER), Reference(schedule.mod).inputs
    barriers = list(re.finditer(rb"bar\.sync\s+0;", ptx := compiled.object_code))
    emulate(compiled, schedule.mod, inputs)

    assert barriers
    for barrier in barriers:
        with pytest.raises(Fault, match="race"):
            emulate(replace(compiled, object_code=ptx[: barrier.start()] + ptx[barrier.end() :]), schedule.mod, inputs)


@pytest.mark.parametrize(
    ("pattern", "replacement", "fault"),
    [
        (r"(ld\.global\S+v4.*\[%rd\d+)\]", r"\1+4]", "misaligned|outside"),
        (r"(st\.global.*\[%rd\d+)\]", r"\1+4096]", "illegal address"),
        (r"\tret;", r"\t@%q bra $L__on;\n\tbar.sync 0;\n$L__on:\n\tret;", "same barrier"),
        (r"\tshfl.*;", r"\t@%q bra $L__on;\n\g<0>\n$L__on:", "lanes of a warp"),
    ],
)
def test_the_emulator_catches_what_a_gpu_forbids(pattern, replacement, fault):
    schedule = default_schedule(tw.workload("softmax:rows=1,cols=1024"), HOPPER, 1)
    compiled = compile_schedule(schedule, HOPPER)
    ptx = re.sub(pattern, replacement, compiled.object_code.decode(), count=1)
    ptx = ptx.replace("\tld.param", "\t.reg .pred %q;\n\tsetp.eq.b32 %q, %tid.x, 3;\n\tld.param", 1)

    with pytest.raises(Fault, match=fault):
        emulate(replace(compiled, object_code=ptx.encode()), schedule.mod, Reference(schedule.mod).inputs)


def product_with(change, spec="matmul:m=256,n=2048,k=512"):
    sch = tw.Schedule(tw.workload(spec))
    block = sch.get_block("matmul")
    change(sch, block, *sch.get_loops(block))
    return sch


def too_many_threads(sch, block, i, j, k):
    sch.bind(j, "threadIdx.x")


def too_deep_a_block(sch, block, i, j, k):
    sch.bind(i, "threadIdx.z")


def too_much_shared(sch, block, i, j, k):
    sch.compute_at(sch.cache_read(block, "B", "shared"), i)


def too_much_local(sch, block, i, j, k):
    sch.compute_at(sch.cache_read(block, "B", "local"), i)


def too_many_registers(sch, block, i, j, k):
    sch.reorder(j, k, i)
    sch.unroll(i)


def blocks_inside_blocks(sch, block, i, j, k):
    sch.compute_at(cache := sch.cache_read(block, "A", "shared"), i)
    sch.bind(sch.get_loops(cache)[1], "blockIdx.x")


def one_axis_twice(sch, block, i, j, k):
    sch.bind(i, "threadIdx.x")
    sch.compute_at(cache := sch.cache_read(block, "A", "local"), i)
    sch.bind(sch.get_loops(cache)[1], "threadIdx.x")


def waiting_for_other_blocks(sch, block, i, j, k):
    sch.bind(j, "blockIdx.x")
    sch.reverse_compute_at(sch.cache_write(block), i)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (too_many_threads, "2048 threads in a block"),
        (too_deep_a_block, "256 steps along threadIdx.z"),
        (too_much_shared, "bytes of shared memory"),
        (too_much_local, "bytes for each thread"),
        (too_many_registers, "registers for each thread"),
        (blocks_inside_blocks, "inside another's blocks"),
        (one_axis_twice, "two loops that are bound to threadIdx.x"),
        (waiting_for_other_blocks, "wait for all the blocks"),
    ],
)
def test_what_a_gpu_cannot_run_is_refused(change, words):
    with pytest.raises(tw.ScheduleError, match=words):
        compile_schedule(product_with(change), HOPPER)
