"""Computes a stage's producers a block of rows at a time, inside its outer loops, so that they stay in the cache.

for i: max[i] = ...                    for i.outer:
for i, j: e[i, j] = ...          ->      for i in block: max[i] = ...
for i, j: y[i, j] = ...                  for i in block, j: e[i, j] = ...
                                         for i.inner, j: y[i, j] = ...
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

from tilewright.kernels.expr.nodes import Expr, Index, Read, Var
from tilewright.kernels.expr.walk import reads
from tilewright.kernels.index.affine import ONE
from tilewright.kernels.schedule.graph import Graph
from tilewright.kernels.schedule.state import Block, Stage
from tilewright.kernels.space.contraction import is_contraction
from tilewright.kernels.space.costs import operations
from tilewright.kernels.space.derivation import Derivation
from tilewright.kernels.space.site import Site, present
from tilewright.kernels.space.sizes import even_blocks, largest_within
from tilewright.kernels.space.threads import share, threads_for

_LEAST_ROWS_OF_A_PRODUCT = 24  # fewer do not pay for reading its other operand again
_ROWS_PER_OVERLAP = 8


class Group(NamedTuple):
    """The producers that can share some leading axes with a stage, consumers first."""

    members: list[Stage]
    row_bytes: float  # what they and the stage write in one step of the innermost shared axis
    overlap: int  # how many rows two neighbouring blocks both compute


def fuse_blocks(site: Site) -> None:
    """For chains with a matrix product in them, such as attention: blocks that fit the second-level cache."""
    if site.stage.at is None:
        _fuse(site, "blocks", lambda _: True, heavy=True)


def fuse_rows(site: Site) -> None:
    """For softmax, normalisation and stencils of several stages. These may lie inside a block of `fuse_blocks`."""

    def light(stage: Stage) -> bool:
        return not is_contraction(site.derivation, stage)

    if light(site.stage) and site.identity not in site.derivation.fused_rows:
        site.derivation.fused_rows.update(stage.block for stage in _fuse(site, "rows", light, heavy=False))


def _fuse(site: Site, name: str, admits: Callable[[Stage], bool], heavy: bool) -> list[Stage]:
    derivation, graph, target = site.derivation, site.derivation.graph, site.target
    if not any(graph.producer(tensor).has_nest for tensor in graph.sources(site.stage)):
        return []
    # `site.axes` would fix the stage's extents, and a stage that fuses nothing may yet be moved itself.
    variables = [axis.var for axis in site.spatial] if site.outer else [a for a in site.stage.tensor.axes if a.hi > 0]
    groups: dict[int, Group] = {}
    for depth in range(1, len(variables) + 1):
        group = _group(derivation, site.stage, variables[:depth], admits)
        if group.members and (not heavy or any(is_contraction(derivation, s) for s in (site.stage, *group.members))):
            groups[depth] = group
    if not groups:
        return []
    everyone = [site.stage, *groups[min(groups)].members]
    threads = threads_for(site, sum(_cycles(derivation, stage) for stage in everyone), f"{name}.parallel")
    extents = [derivation.example(var.extent or ONE) for var in variables]

    def room(group: Group) -> float:
        return target.l2 / 2 if heavy else target.l2 / 4 if group.overlap else target.l1 / 2

    complete = [depth for depth, group in groups.items() if len(group.members) == len(everyone) - 1]
    plenty = [depth for depth in complete if prod(extents[:depth]) >= threads]
    fitting = [depth for depth in plenty if groups[depth].row_bytes <= room(groups[depth])]
    whole_rows = [depth for depth in plenty if depth < len(variables) or site.stage.reducer or len(variables) == 1]
    usual = min(set(fitting) & set(whole_rows), default=max(whole_rows, default=0))
    depth = site.choose(f"{name}.depth", (0, *groups), usual)
    if not depth:
        return []
    group = groups[depth]
    shared = [axis for axis in site.spatial if axis.var in variables[:depth]]
    if not shared:
        return []
    *leading, blocked = shared
    least = _LEAST_ROWS_OF_A_PRODUCT if heavy and _is_rows_of_a_product(site.stage, depth) else 1
    wanted = max(least, group.overlap * _ROWS_PER_OVERLAP, room(group) / group.row_bytes)
    jobs = prod(axis.extent for axis in leading)
    sizes = even_blocks(blocked.extent, multiple=site.lanes if blocked.var is site.stage.tensor.axes[-1] else 1)
    sizes = even_blocks(blocked.extent) if group.row_bytes > 64 else sizes
    even = [size for size in sizes if _is_even(jobs * -(-blocked.extent // size), threads)]
    size = 1 if heavy and least == 1 and threads > 1 else largest_within(even or sizes[:1], wanted)
    outer, inner = site.split(blocked, site.choose(f"{name}.size{depth}", sizes, size))
    site.axes[: len(shared)] = present(inner)
    if not (taken := present(*leading, outer)):
        return []
    site.arrange([axis.loop for axis in (*taken, *site.axes)], only_if_needed=True)
    site.outer += share(site, taken, threads, whole=True)
    for member in group.members:
        site.sch.compute_at(derivation.site(member).block, site.outer[-1])
    if not heavy:
        _prefetch_next_block(site, [site.stage, *group.members])
    return group.members


def _group(derivation: Derivation, root: Stage, shared: Sequence[Var], admits: Callable[[Stage], bool]) -> Group:
    graph = derivation.graph
    counterparts: dict[Block, Sequence[Var]] = {root.block: shared}
    overlaps = {root.block: 0}
    members = []
    for result in reversed(graph.stages):
        readers, stage = graph.readers(result.tensor), graph.producer(result.tensor)
        if not readers or not all(reader.block in counterparts for reader in readers) or result.is_output:
            continue
        if not stage.has_nest or derivation.site(stage).finished or derivation.site(stage).outer or not admits(stage):
            continue
        uses = [(reader, read) for reader in readers for read in _reads(graph, reader) if read.tensor is result.tensor]
        found = {tuple(_dimension(read, var) for var in counterparts[reader.block]) for reader, read in uses}
        dimensions = [dimension for dimension in next(iter(found)) if dimension is not None]
        if len(found) > 1 or len(set(dimensions)) < len(shared) or derivation.is_constant(result.tensor):
            continue
        reaches = [
            [_reach(read, d, counterparts[reader.block][n]) for reader, read in uses] for n, d in enumerate(dimensions)
        ]
        widths = [max(hi for _, hi in each) - min(lo for lo, _ in each) for each in reaches]
        if any(widths[:-1]) or widths[-1] > stage.tensor.axes[dimensions[-1]].hi / 2 or widths[-1] > 1 << 10:
            continue
        counterparts[stage.block] = [stage.tensor.axes[dimension] for dimension in dimensions]
        overlaps[stage.block] = int(widths[-1]) + max(overlaps[reader.block] for reader in readers)
        members.append(stage)
    steps = prod(derivation.example(var.extent or ONE) for var in shared)
    written = sum(derivation.bytes(stage.tensor) for stage in (root, *members))
    return Group(members, written / steps, max(overlaps.values()))


def _reads(graph: Graph, stage: Stage) -> list[Read]:
    parts: list[Expr | None] = [graph.body(stage), graph.epilogue(stage)]
    return [read for part in parts if part is not None for read in reads(part)]


def _dimension(read: Read, var: Var) -> int | None:
    """The one dimension of the read that advances with `var`."""
    strides = [index.value.stride(var) if isinstance(index, Index) else None for index in read.indices]
    moving = [dimension for dimension, stride in enumerate(strides) if stride != 0]
    return moving[0] if len(moving) == 1 and (strides[moving[0]] or 0) > 0 else None


def _reach(read: Read, dimension: int, var: Var) -> tuple[float, float]:
    index = read.indices[dimension]
    assert isinstance(index, Index)
    rest = index.value.partition([var])[1]
    return rest.lo, rest.hi


def _is_rows_of_a_product(stage: Stage, depth: int) -> bool:
    """Whether the blocked axis is the last but one. Any before it are taken to be a batch."""
    return depth >= sum(axis.hi > 0 for axis in stage.tensor.axes) - 1


def _is_even(jobs: int, threads: int) -> bool:
    return -(-jobs // threads) * threads <= 1.1 * jobs


def _cycles(derivation: Derivation, stage: Stage) -> float:
    steps = prod(derivation.example(axis.extent or ONE) for axis in stage.tensor.axes + stage.reduce_axes)
    return steps / derivation.target.lanes(stage.tensor.dtype) * (operations(derivation.graph.body(stage)) / 2 + 1)


def _prefetch_next_block(site: Site, stages: list[Stage]) -> None:
    """The stage that computes most has the most time to spare, in which the next block's input can arrive."""
    derivation, graph = site.derivation, site.derivation.graph
    inside = {graph.result(stage).tensor for stage in stages}
    large = {
        t for s in stages for t in graph.sources(s) if t not in inside and derivation.bytes(t) > site.target.l2 / 2
    }
    fetchers = [stage for stage in stages if large.intersection(graph.sources(stage))]
    if fetchers and site.stage.at is None and site.choose("rows.prefetch", (False, True), True):
        busiest = max(fetchers, key=lambda stage: _cycles(derivation, stage))
        for tensor in [tensor for tensor in graph.sources(busiest) if tensor in large]:
            site.sch.prefetch(derivation.site(busiest).block, tensor, site.outer[-1], 1)
