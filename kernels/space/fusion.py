"""Computes a stage's producers a block of rows at a time, inside its outer loops, so that they stay in the cache.

for i: max[i] = ...                    for i.outer:
for i, j: e[i, j] = ...          ->      for i in block: max[i] = ...
for i, j: y[i, j] = ...                  for i in block, j: e[i, j] = ...
                                         for i.inner, j: y[i, j] = ...
"""

from collections.abc import Callable
from math import prod

from tilewright.kernels.expr.nodes import Var
from tilewright.kernels.expr.walk import free_variables, reads
from tilewright.kernels.index.affine import ceil_div
from tilewright.kernels.schedule.state import Stage
from tilewright.kernels.space.contraction import is_contraction
from tilewright.kernels.space.costs import operations
from tilewright.kernels.space.derivation import Derivation
from tilewright.kernels.space.groups import Group, group_of
from tilewright.kernels.space.site import Axis, Site, present
from tilewright.kernels.space.sizes import even_blocks, ladder, largest_within
from tilewright.kernels.space.threads import share, threads_for

_LEAST_REUSE = 32
_ROWS_PER_OVERLAP = 8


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
    """Returns the stages that it has placed."""
    derivation, graph = site.derivation, site.derivation.graph
    if not any(graph.producer(tensor).has_nest for tensor in graph.sources(site.stage)):
        return []
    # `site.axes` would fix the stage's extents, and a stage that fuses nothing may yet be moved itself.
    variables = [axis.var for axis in site.spatial] if site.outer else [a for a in site.stage.tensor.axes if a.hi > 0]
    groups: dict[int, Group] = {}
    for depth in range(1, len(variables) + 1):
        group = group_of(derivation, site.stage, variables[:depth], admits)
        if not group.members or (
            heavy and not any(is_contraction(derivation, s) for s in (site.stage, *group.members))
        ):
            break
        groups[depth] = group
    if not groups:
        return []
    cycles = sum(_cycles(derivation, stage) for stage in (site.stage, *groups[1].members))
    threads = threads_for(site, cycles, f"{name}.parallel")
    depth = site.choose(f"{name}.depth", (0, *groups), _usual_depth(site, variables, groups, threads, heavy))
    shared = [axis for axis in site.spatial if axis.var in variables[:depth]] if depth else []
    if not shared:
        return []
    group = groups[depth]
    size = site.choose(f"{name}.size{depth}", *_block_sizes(site, shared, group, threads, heavy))
    outer, inner = site.split(shared[-1], size)
    site.axes[: len(shared)] = present(inner)
    if not (taken := present(*shared[:-1], outer)):
        return []
    site.arrange([axis.loop for axis in (*taken, *site.axes)], only_if_needed=True)
    site.outer += share(site, taken, threads, whole=True)
    for member in group.members:
        site.sch.compute_at(derivation.site(member).block, site.outer[-1])
    if not heavy:
        _prefetch_next_block(site, [site.stage, *group.members])
    return group.members


def _room(site: Site, group: Group, heavy: bool) -> float:
    """The bytes that one block should write."""
    return site.target.l2 / 2 if heavy else site.target.l2 / 4 if group.overlap else site.target.l1 / 2


def _usual_depth(site: Site, variables: list[Var], groups: dict[int, Group], threads: int, heavy: bool) -> int:
    """As few shared axes as make a block fit, so long as no producer drops out and every thread gets a block."""
    extents = [site.derivation.points([var]) for var in variables]
    whole_rows = len(variables) - (site.stage.reducer is None and len(variables) > 1)
    usable = [
        depth
        for depth, group in groups.items()
        if depth <= whole_rows and len(group.members) == len(groups[1].members) and prod(extents[:depth]) >= threads
    ]
    fitting = [depth for depth in usable if groups[depth].row_bytes <= _room(site, groups[depth], heavy)]
    even = [
        d for d in fitting if d == usable[-1] or _is_even(prod(extents[:d]), threads) or extents[d - 1] > 4 * threads
    ]
    return min(even, default=max(usable, default=0))


def _block_sizes(site: Site, shared: list[Axis], group: Group, threads: int, heavy: bool) -> tuple[list[int], int]:
    """The rows that a block may have, and the default."""
    extent, jobs = shared[-1].extent, prod(axis.extent for axis in shared[:-1])
    least = _least_rows(site.derivation, [site.stage, *group.members], group) if heavy else 1
    wanted = max(least, group.overlap * _ROWS_PER_OVERLAP, _room(site, group, heavy) / group.row_bytes)
    sizes = even_blocks(extent) if heavy else [*ladder(extent - 1), extent]
    sizes = [size for size in sizes if size <= 8 * wanted]
    even = [size for size in sizes if _is_even(jobs * ceil_div(extent, size), threads)]
    exact = [size for size in even if extent % size == 0 and max(least, wanted / 3) <= size <= wanted]
    return sizes, 1 if heavy and least == 1 else largest_within(exact or even or sizes[:1], wanted)


def _least_rows(derivation: Derivation, stages: list[Stage], group: Group) -> float:
    """Each block reads again the operands that do not follow it, which must be small beside its work."""
    least = 1.0
    for stage in stages:
        if is_contraction(derivation, stage):
            blocked, rows = group.blocked[stage.block], derivation.elements(stage.tensor)
            for read in reads(derivation.graph.body(stage)):
                used = free_variables(read)
                if blocked not in used and not used.isdisjoint(stage.reduce_axes):
                    reuse = rows / derivation.points(a for a in stage.tensor.axes if a in used)
                    least = max(least, _LEAST_REUSE * derivation.points([blocked]) / reuse)
    return least


def _is_even(jobs: int, threads: int) -> bool:
    return ceil_div(jobs, threads) * threads <= 1.1 * jobs


def _cycles(derivation: Derivation, stage: Stage) -> float:
    steps = derivation.points(stage.all_axes)
    return steps / derivation.target.lanes(stage.tensor.dtype) * (operations(derivation.graph.body(stage)) / 2 + 1)


def _prefetch_next_block(site: Site, stages: list[Stage]) -> None:
    """The stage that computes most has the most time to spare, in which the next block's input can arrive."""
    derivation, graph = site.derivation, site.derivation.graph
    inside = {graph.result(stage).tensor for stage in stages}
    large = {
        t for s in stages for t in graph.sources(s) if t not in inside and derivation.bytes(t) > site.target.l2 / 2
    }
    fetchers = [stage for stage in stages if large.intersection(graph.sources(stage))]
    if not fetchers or site.stage.at is not None:
        return
    fetchers.sort(key=lambda stage: _cycles(derivation, stage), reverse=True)
    rank = site.choose("rows.prefetch", range(min(len(fetchers), 3) + 1), 1)  # 0 is none, and 1 the busiest
    if not rank:
        return
    fetcher, result = fetchers[rank - 1], graph.result(site.stage)
    block, sources = derivation.site(fetcher).block, graph.sources(fetcher)
    for tensor in [tensor for tensor in sources if tensor in large]:
        site.sch.prefetch(block, tensor, site.outer[-1], 1)
    alike = any(tensor.extents == result.tensor.extents for tensor in (*sources, fetcher.tensor))
    distant = result.is_output and derivation.bytes(result.tensor) > site.target.l2 / 2
    if alike and distant and site.choose("rows.claim", (False, True), fetcher.block is not site.identity):
        site.sch.prefetch(block, result.tensor, site.outer[-1], int(fetcher.block is site.identity))
