"""What a cost model sees of a schedule: figures from its loop nests, with no lowering and no code.

Most are ratios, to the work that the expression needs or to the target's registers and caches, so that what one
workload teaches holds for another.
"""

import math
from collections.abc import Mapping
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from tilewright.kernels.backends import backend_of
from tilewright.kernels.expr.nodes import Index, Tensor
from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.index.affine import Affine, Var
from tilewright.kernels.schedule.regions import Nest, loop_nests
from tilewright.kernels.schedule.schedule import Schedule
from tilewright.kernels.schedule.state import PARALLEL, VECTORIZED
from tilewright.kernels.target import CACHE_LINE, Target

_FAR = 1 << 20  # the stride of an index that is not linear


class NestFeatures(NamedTuple):
    """Of one stage's loops, enclosing ones included. The *body* is what its vector and unrolled loops make."""

    share: float  # its instructions, over those of the whole workload if that ran in full vectors
    waste: float  # iterations over the stage's own, which padding and recomputation raise
    lane_use: float
    vectors: float  # across the vector loop
    vector_reduces: float
    copies: float  # of the expression in the body
    accumulators: float  # over the target's registers
    loads: float  # for each copy
    strided_loads: float
    strided_store: float
    inner_trips: float  # of the loop round the body
    inner_stride: float  # the longest of any access along that loop, in bytes
    reduction_run: float  # steps between stores of the accumulators
    passes: float  # over each element of the result
    ragged: float  # the share of bodies that meet an edge
    guards: float
    l1_traffic: float  # bytes into that cache for each iteration
    l2_traffic: float
    l3_traffic: float
    l1_fill: float  # the largest working set that fits, over the cache's size
    l2_fill: float
    jobs: float  # parallel iterations for each thread
    balance: float  # the share of the threads' time that is used
    forks: float
    attached: float
    prefetches: float
    prefetch_distance: float
    unroll_hint: float
    stream_hint: float
    blocks: float  # the rest are for a GPU
    block_threads: float
    row_threads: float
    shared_hints: float


COUNT = 2 * len(NestFeatures._fields) + 8


def features(sch: Schedule, target: Target, threads: int) -> list[float]:
    """`COUNT` figures: the two stages with the most instructions, and totals."""
    sizes, pairs = _Sizes(sch.mod.sizes), nest_features(sch, target, threads)
    ideal, nests = _ideal(sch.mod, sizes, target), [nest for nest, _ in pairs]
    described = sorted((figures for _, figures in pairs), reverse=True)
    leading = [figure for nest in described[:2] for figure in nest]
    buffers = [_bytes(nest.result, [sizes.of(span.extent) for span in nest.region]) for nest in nests]
    scratch = sum(size for nest, size in zip(nests, buffers, strict=True) if nest.result not in sch.mod.outputs)
    totals = [
        len(nests),
        sum(nest.share for nest in described),
        sum(nest.share * max(1, nest.loads + 3 * nest.strided_loads) / nest.balance for nest in described),
        sum(nest.share for nest in described[1:]),
        scratch / target.l2,
        _argument_bytes(sch.mod) / target.l2,
        ideal / _argument_bytes(sch.mod),
        threads,
    ]
    return [*leading, *[0.0] * (COUNT - len(totals) - len(leading)), *totals]


def nest_features(sch: Schedule, target: Target, threads: int) -> list[tuple[Nest, NestFeatures]]:
    sizes = _Sizes(sch.mod.sizes)
    ideal = _ideal(sch.mod, sizes, target)
    return [(nest, _describe(nest, sizes, target, threads, ideal)) for nest in loop_nests(sch.stages)]


def _ideal(workload: Workload, sizes: "_Sizes", target: Target) -> float:
    """The workload's instructions, if it ran in full vectors."""
    iterations = sum(_iterations(tensor, sizes) for tensor in workload.tensors if tensor.body is not None)
    return max(1.0, iterations / target.lanes(workload.outputs[0].dtype))


class _Sizes(dict[Var, int]):
    """Example sizes for symbolic extents, and the first iteration of every loop."""

    def __init__(self, by_name: Mapping[str, int]) -> None:
        self.by_name = by_name

    def __missing__(self, var: Var) -> int:
        return self.by_name[var.name] if var.kind == "size" else 0

    def of(self, value: Affine | None) -> int:
        return 1 if value is None else max(1, int(value.evaluate(self)))


class _Loop(NamedTuple):
    counter: Var
    extent: int
    reduces: bool
    mark: str | None


class _Footprint:
    """A tensor's box, which grows as loops are taken in from the innermost outwards."""

    def __init__(self, tensor: Tensor, indices: list[Affine | None], sizes: _Sizes) -> None:
        self.tensor, self.indices = tensor, indices
        self.shape = [sizes.of(extent) for extent in tensor.extents]
        self.item = np.dtype(tensor.dtype).itemsize
        self.reach, self.count = [1] * len(indices), [1] * len(indices)
        self.variables = frozenset[Var]().union(*(index.variables for index in indices if index is not None))
        self.bytes = CACHE_LINE

    def stride(self, counter: Var) -> int:
        """In elements."""
        total = 0
        for index, extent in zip(self.indices, self.shape, strict=True):
            step = None if index is None else index.stride(counter)
            total = total * extent + (_FAR if step is None else abs(step))
        return total

    def take_in(self, loop: _Loop) -> None:
        if loop.counter not in self.variables:
            return
        for dimension, index in enumerate(self.indices):
            if index is None or loop.counter in index.variables:
                step = None if index is None else index.stride(loop.counter)
                self.reach[dimension] += abs(_FAR if step is None else step) * (loop.extent - 1)
                self.count[dimension] *= loop.extent
        box = list(map(min, self.reach, self.count, self.shape))
        run, whole = self.item, True  # the bytes that lie side by side
        while box and whole:
            whole = box[-1] == self.shape[len(box) - 1]
            run *= box.pop()
        self.bytes = math.prod(box) * -(-run // CACHE_LINE) * CACHE_LINE


def _describe(nest: Nest, sizes: _Sizes, target: Target, threads: int, ideal: float) -> NestFeatures:
    stage = nest.stage
    loops = [
        _Loop(counter, sizes.of(counter.extent), loop.reduces, nest.graph.by_block[loop.block].marks.get(loop))
        for loop, counter in (nest.outer | nest.counters).items()
    ]
    own = [loop for loop in loops[len(nest.outer) :] if loop.extent > 1]
    if batch := nest.graph.batch(stage):
        loops.insert(
            0, _Loop(batch.counter, sizes.of(batch.counter.extent), False, PARALLEL if batch.parallel else None)
        )
    static = backend_of(target).static_marks
    body = [loop for loop in own if loop.mark in static]
    rolled = [loop for loop in own if loop.mark not in static]
    vector = next((loop for loop in body if loop.mark == VECTORIZED), None)
    lanes = target.lanes(stage.tensor.dtype)
    width = vector.extent if vector else 1
    vectors = -(-width // lanes)

    def copies(among: list[_Loop]) -> int:
        return math.prod(vectors if loop is vector else loop.extent for loop in among)

    write = _Footprint(nest.result, list(nest.indices), sizes)
    distinct = {
        (read.tensor, *(i.value if isinstance(i, Index) else None for i in read.indices)) for read in nest.reads
    }
    reads = [_Footprint(tensor, indices, sizes) for tensor, *indices in distinct]  # type: ignore[arg-type]
    loads = [copies([loop for loop in body if loop.counter in read.variables]) for read in reads]
    strided = [n for n, read in zip(loads, reads, strict=True) if vector and read.stride(vector.counter) > 1]
    iterations = math.prod(loop.extent for loop in loops)
    reduction_run = math.prod(loop.extent for loop in takewhile(lambda loop: loop.reduces, reversed(rolled)))
    parallel = next((place for place, loop in enumerate(loops) if loop.mark == PARALLEL), None)
    jobs = 1 if parallel is None else loops[parallel].extent
    traffic, fill = _cache_use(loops, [write, *reads], (target.l1, target.l2, target.l3 or 8 * target.l2))
    return NestFeatures(
        share=iterations / width * vectors / ideal,
        waste=iterations / _iterations(stage.tensor, sizes),
        lane_use=width / (vectors * lanes),
        vectors=vectors if vector else 0,
        vector_reduces=bool(vector and vector.reduces),
        copies=copies(body),
        accumulators=copies([loop for loop in body if loop is vector or not loop.reduces]) / target.registers,
        loads=sum(loads) / copies(body),
        strided_loads=sum(strided) / copies(body),
        strided_store=bool(vector and write.stride(vector.counter) > 1),
        inner_trips=rolled[-1].extent if rolled else 1,
        inner_stride=max(each.stride(rolled[-1].counter) * each.item for each in [write, *reads]) if rolled else 0,
        reduction_run=reduction_run,
        passes=math.prod(loop.extent for loop in rolled if loop.reduces) / reduction_run,
        ragged=_ragged(nest, loops, body),
        guards=len(nest.guards),
        l1_traffic=traffic[0],
        l2_traffic=traffic[1],
        l3_traffic=traffic[2],
        l1_fill=fill[0],
        l2_fill=fill[1],
        jobs=jobs / threads,
        balance=jobs / (-(-jobs // threads) * threads),
        forks=0 if parallel is None else math.prod(loop.extent for loop in loops[:parallel]),
        attached=len(nest.outer),
        prefetches=len(stage.prefetches),
        prefetch_distance=max((prefetch.distance for prefetch in stage.prefetches), default=0),
        unroll_hint=stage.hints.get("unroll", 0),
        stream_hint=stage.hints.get("stream", 0),
        blocks=_bound(loops, "blockIdx"),
        block_threads=_bound(loops[len(nest.outer) :], "threadIdx"),
        row_threads=_bound(loops[len(nest.outer) :], "threadIdx.x"),
        shared_hints=sum(2 * ("double_buffer" in each.hints) + ("pad" in each.hints) for each in nest.graph.stages),
    )


def _bound(loops: list[_Loop], axes: str) -> int:
    return math.prod(loop.extent for loop in loops if loop.mark and loop.mark.startswith(axes))


def _cache_use(
    loops: list[_Loop], accesses: list[_Footprint], caches: tuple[int, ...]
) -> tuple[list[float], list[float]]:
    """A cache is refilled on each trip of the innermost loop whose single trip still fits in it."""
    traffic, fill = [0.0] * len(caches), [0.0] * len(caches)
    iterations, inner = 1, 0
    for loop in reversed(loops):
        iterations *= loop.extent
        for access in accesses:
            access.take_in(loop)
        by_tensor: dict[Tensor, int] = {}
        for access in accesses:  # a stencil's reads overlap
            by_tensor[access.tensor] = max(access.bytes, by_tensor.get(access.tensor, 0))
        working_set = sum(by_tensor.values())
        for level, size in enumerate(caches):
            if inner <= size:
                traffic[level], fill[level] = working_set / iterations, inner / size
        inner = working_set
    return traffic, fill


def _ragged(nest: Nest, loops: list[_Loop], body: list[_Loop]) -> float:
    inside = {loop.counter for loop in body}
    share = 0.0
    for guard in nest.guards:
        if not guard.variables.isdisjoint(inside):
            share += 1 / math.prod(e.extent for e in loops if e.counter in guard.variables and e.counter not in inside)
    return share


def _iterations(tensor: Tensor, sizes: _Sizes) -> int:
    return math.prod(sizes.of(axis.extent) for axis in (*tensor.axes, *tensor.reduce_axes))


def _bytes(tensor: Tensor, shape: list[int]) -> int:
    return math.prod(shape) * np.dtype(tensor.dtype).itemsize


def _argument_bytes(workload: Workload) -> int:
    return sum(_bytes(tensor, list(workload.shape_of(tensor))) for tensor in (*workload.inputs, *workload.outputs))
