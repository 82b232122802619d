"""What a cost model sees of a schedule: figures from its loop nests, with no lowering and no code.

Most are ratios, to the work that the expression needs or to the target's registers and caches, so that what one
workload teaches holds for another.
"""

import math
from collections.abc import Mapping, Set
from itertools import takewhile
from operator import truediv
from typing import NamedTuple

import numpy as np

from tilewright.kernels.backends import backend_of
from tilewright.kernels.expr.nodes import Binary, Expr, Index, Read, Tensor
from tilewright.kernels.expr.walk import children, free_variables, postorder
from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.index.affine import Affine, Var
from tilewright.kernels.schedule.regions import Nest, loop_nests
from tilewright.kernels.schedule.schedule import Schedule
from tilewright.kernels.schedule.state import PARALLEL, VECTORIZED, Block
from tilewright.kernels.space.costs import LATENCY, moves, operations, own_operations
from tilewright.kernels.target import CACHE_LINE, Target

_FAR = 1 << 20  # the stride of an index that is read from data

# A usual core, for the estimate of cycles. The trees learn how the one at hand differs.
_BYTES_A_CYCLE = (32, 10, 6)  # into each cache
_LOOP_CYCLES, _ACROSS_CYCLES, _FORK_CYCLES = 8, 5, 1500  # to enter a loop, to combine a vector's lanes, to fork
_STREAM = 0.05  # what each run of addresses that a tile follows at one time adds to the cost of fetching
_LOOKAHEAD = 48  # the additions that the core sees ahead
_UNHIDDEN = 0.4  # of the lesser of two costs that overlap


class NestFeatures(NamedTuple):
    """Of one stage's loops, enclosing ones included. The *body* is what its vector and unrolled loops make."""

    share: float  # its instructions, over those of the whole workload if that ran in full vectors
    issue: float  # estimated cycles to issue them, on the same scale
    fetch: float  # and to fill the caches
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


COUNT = 2 * len(NestFeatures._fields) + 9


def features(sch: Schedule, target: Target, threads: int) -> list[float]:
    """`COUNT` figures: the two stages with the most instructions, and totals. The last is the estimated speed."""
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
        1 / max(1e-9, sum(_cycles(nest, threads, ideal) for nest in described)) if backend_of(target).threaded else 1,
    ]
    return [*leading, *[0.0] * (COUNT - len(totals) - len(leading)), *totals]


def nest_features(sch: Schedule, target: Target, threads: int) -> list[tuple[Nest, NestFeatures]]:
    sizes = _Sizes(sch.mod.sizes)
    ideal = _ideal(sch.mod, sizes, target)
    nests, described, touched = loop_nests(sch.stages), {}, dict[Block, set[Tensor]]()
    blocks = {n.result: _bytes(n.result, [sizes.of(span.extent) for span in n.region]) for n in nests if n.outer}
    whole = _argument_bytes(sch.mod) + sum(blocks.values())
    for nest in sorted(nests, key=lambda nest: len(nest.outer)):
        fused = touched.setdefault(nest.graph.outermost(nest.stage).block, set())
        described[nest] = _describe(nest, sizes, target, threads, ideal, _Residents(whole, blocks, fused))
        fused.update(read.tensor for read in nest.reads)
    return [(nest, described[nest]) for nest in nests]


def _cycles(nest: NestFeatures, threads: int, ideal: float) -> float:
    alone = _overlapped(nest.issue, nest.fetch)
    return alone / (threads * nest.balance) + (0 if nest.attached else nest.forks * _FORK_CYCLES / ideal)


def _overlapped(first: float, second: float) -> float:
    return max(first, second) + _UNHIDDEN * min(first, second)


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


class _Residents(NamedTuple):
    """What a nest may find in a cache, if that is large enough."""

    whole: int  # the bytes of everything, which the last call has left there
    blocks: Mapping[Tensor, int]  # the results that are computed a block at a time, with a block's bytes
    fused: set[Tensor]  # what other stages in the same loops read too


class _Footprint:
    """A tensor's box, which grows as loops are taken in from the innermost outwards."""

    def __init__(self, tensor: Tensor, indices: list[Affine | None], sizes: _Sizes) -> None:
        self.tensor, self.indices, self.sizes = tensor, indices, sizes
        self.shape = [sizes.of(extent) for extent in tensor.extents]
        self.item = np.dtype(tensor.dtype).itemsize
        self.reach, self.count = [1] * len(indices), [1] * len(indices)
        self.variables = frozenset[Var]().union(*(index.variables for index in indices if index is not None))
        self.bytes = CACHE_LINE

    def stride(self, counter: Var) -> int:
        """In elements."""
        total = 0
        for index, extent in zip(self.indices, self.shape, strict=True):
            total = total * extent + self._moved(index, counter, 1)
        return total

    def _moved(self, index: Affine | None, counter: Var, steps: int) -> int:
        """How far the index goes in a loop's first steps. That of a fused loop is not linear, but mostly acts so."""
        if index is None or (stride := index.stride(counter)) is not None:
            return steps * (_FAR if index is None else abs(stride or 0))
        later = _Sizes(self.sizes.by_name)
        later[counter] = steps
        return abs(int(index.evaluate(later) - index.evaluate(self.sizes)))

    def take_in(self, loop: _Loop) -> None:
        if loop.counter not in self.variables:
            return
        for dimension, index in enumerate(self.indices):
            if index is None or loop.counter in index.variables:
                steps = loop.extent - 1
                self.reach[dimension] += max(self._moved(index, loop.counter, n) * steps // n for n in {1, steps or 1})
                self.count[dimension] *= loop.extent
        box = list(map(min, self.reach, self.count, self.shape))
        run, whole = self.item, True  # the bytes that lie side by side
        while box and whole:
            whole = box[-1] == self.shape[len(box) - 1]
            run *= box.pop()
        self.bytes = math.prod(box) * -(-run // CACHE_LINE) * CACHE_LINE


def _describe(
    nest: Nest, sizes: _Sizes, target: Target, threads: int, ideal: float, residents: _Residents
) -> NestFeatures:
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
    caches = (target.l1, target.l2, target.l3 or 8 * target.l2)
    traffic, fill, missing = _cache_use(loops, len(nest.outer), [write, *reads], caches, residents)
    done = iterations * _inside_guards(nest, loops, sizes, vector, lanes)
    tile = _Tile(nest, target, body, rolled, reduction_run)
    return NestFeatures(
        share=iterations / width * vectors / ideal,
        issue=done / math.prod(loop.extent for loop in body) * tile.cycles(write, reads) / ideal,
        fetch=done * sum(map(truediv, missing, _BYTES_A_CYCLE)) * (1 + _STREAM * tile.streams([write, *reads])) / ideal,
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


class _Tile:
    """What the `body` loops make of a stage, inside the `rolled` ones. It keeps its sums for `run` steps."""

    def __init__(self, nest: Nest, target: Target, body: list[_Loop], rolled: list[_Loop], run: int) -> None:
        self.nest, self.target, self.body, self.run = nest, target, body, run
        self.inner = rolled[-1] if rolled else None
        self.vector = next((loop for loop in body if loop.mark == VECTORIZED), None)
        self.lanes = min(target.lanes(nest.stage.tensor.dtype), self.vector.extent if self.vector else 1)

    def cycles(self, write: _Footprint, reads: list[_Footprint]) -> float:
        """For one step, on a core that does two operations and two loads, or a store, in each cycle."""
        nest, vector = self.nest, self.vector
        work = self._operations(nest.body)
        hoisted = [self.inner is not None and self.inner.counter not in read.variables for read in reads]
        loading = sum(self._moves(read) for read, once in zip(reads, hoisted, strict=True) if not once) / 2
        storing = self._moves(write)
        entering = _LOOP_CYCLES / self.inner.extent if self.inner else 1
        if not nest.stage.reducer:
            return _overlapped(work / 2, loading + storing) + 1 + entering
        copies = self._copies({loop.counter for loop in self.body})
        totals = self._copies({loop.counter for loop in self.body if loop is vector or not loop.reduces})
        work += 0 if isinstance(nest.body, Binary) and nest.body.op == "*" else copies  # a product's is fused
        spilled = max(0, totals + 2 - self.target.registers)
        waiting = LATENCY * copies / totals * min(1, self.run * copies / _LOOKAHEAD)  # or the next tile overlaps
        step = max(_overlapped(work / 2, loading + spilled) + 0.5, waiting)
        results = self._copies(write.variables)
        finish = 2 * storing + results * (operations(nest.epilogue) / 2 if nest.epilogue else 0)
        finish += results * _ACROSS_CYCLES + totals / 2 if vector and vector.reduces else 0
        return step + entering + finish / self.run

    def streams(self, accesses: list[_Footprint]) -> int:
        """Of the rows that it walks along, which the hardware must prefetch."""
        rows = [loop for loop in self.body if loop is not self.vector]
        return sum(
            math.prod(loop.extent for loop in rows if each.stride(loop.counter) * each.item > 4 * CACHE_LINE)
            for each in accesses
            if self.vector
            and self.vector.counter in each.variables
            and self.inner
            and self.inner.counter in each.variables
        )

    def _copies(self, variables: Set[Var]) -> int:
        counts = (
            -(-e.extent // self.lanes) if e is self.vector else e.extent for e in self.body if e.counter in variables
        )
        return math.prod(counts)

    def _operations(self, body: Expr) -> int:
        """Each is done once for every copy of the body in which it differs."""
        variables: dict[Expr, frozenset[Var]] = {}
        total = 0
        for node in postorder(body):
            inner = [] if isinstance(node, Read) else children(node)
            variables[node] = frozenset().union(*map(variables.__getitem__, inner)) if inner else free_variables(node)
            total += cost * self._copies(variables[node]) if (cost := own_operations(node)) else 0
        return total

    def _moves(self, access: _Footprint) -> float:
        stride = access.stride(self.vector.counter) if self.vector else 0
        across = [loop.extent for loop in self.body if loop is not self.vector and access.stride(loop.counter) == 1]
        each = moves(None if stride >= _FAR else stride, self.lanes, bool(across))
        graph = self.nest.graph.by_tensor[access.tensor]
        if stride == 1 and (graph.body is None or graph.is_output):  # the caller's arrays are not aligned
            each += self.lanes * access.item / CACHE_LINE
        return each * self._copies(access.variables)


def _inside_guards(nest: Nest, loops: list[_Loop], sizes: _Sizes, vector: _Loop | None, lanes: int) -> float:
    """The share of the iterations that are done. Those beyond an edge are skipped, but for the rest of a vector."""
    last = _Sizes(sizes.by_name)
    last.update((loop.counter, loop.extent - 1) for loop in loops)
    share = 1.0
    for guard in nest.guards:
        most, least = int(guard.evaluate(sizes)), int(guard.evaluate(last))
        step = lanes if vector and vector.counter in guard.variables else 1
        if least < 0 <= most:
            share *= min(1, -(-(most + 1) // step) * step / (most + 1 - least))
    return share


def _cache_use(
    loops: list[_Loop], outer: int, accesses: list[_Footprint], caches: tuple[int, ...], residents: _Residents
) -> tuple[list[float], list[float], list[float]]:
    """For each cache: the bytes that an iteration brings in, its fill, and those bytes less what it holds already.

    A cache is refilled on each trip of the innermost loop whose single trip still fits in it.
    """
    traffic, fill, missing = [0.0] * len(caches), [0.0] * len(caches), [0.0] * len(caches)
    iterations, inner, own = 1, 0, 0
    for depth, loop in reversed(list(enumerate(loops))):
        iterations *= loop.extent
        for access in accesses:
            access.take_in(loop)
        by_tensor: dict[Tensor, int] = {}
        for access in accesses:  # a stencil's reads overlap
            by_tensor[access.tensor] = max(access.bytes, by_tensor.get(access.tensor, 0))
        working_set = sum(by_tensor.values())
        own = working_set if depth >= outer else own
        for level, size in enumerate(caches):
            if inner <= size:
                held = {tensor for tensor in by_tensor if residents.blocks.get(tensor, size) <= size / 2}
                held |= residents.fused if outer and own <= size / 2 else set()
                absent = sum(n for tensor, n in by_tensor.items() if tensor not in held and residents.whole > size)
                traffic[level], fill[level], missing[level] = (
                    working_set / iterations,
                    inner / size,
                    absent / iterations,
                )
        inner = working_set
    return traffic, fill, missing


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
