"""Time loops. A product that does not wait for the state is done for all steps at once, as one larger product.

Where no part of the state reads another, a block of it stays in registers, or in a cache, to the last step:

for t:                      parallel for block:
  for i: next[i] = ...  ->    for t:
                                for i in block: next[i] = ...
"""

from math import prod

from tilewright.kernels.expr.nodes import LoopResult, Scan
from tilewright.kernels.expr.walk import free_variables, reads
from tilewright.kernels.index.affine import ceil_div
from tilewright.kernels.schedule.batches import batch_extents, batch_faults, new_batch
from tilewright.kernels.schedule.caches import hoistable_from
from tilewright.kernels.schedule.state import Stage
from tilewright.kernels.schedule.tilings import largest_within
from tilewright.kernels.space.costs import operations
from tilewright.kernels.space.marks import threads_for
from tilewright.kernels.space.reductions import is_contraction
from tilewright.kernels.space.site import Site

_MOST_VECTORS = 8  # of each state, in registers
_LEAST_REUSE = 8  # rows of a product, which reads all its weights for them
_MOST_GROWTH = 8  # of what is stored for all steps, over what they take in


def hoist_product(site: Site) -> None:
    stage, derivation, graph = site.stage, site.derivation, site.derivation.graph
    if not stage.reducer or site.dissolves or (step := hoistable_from(graph, stage)) is None or step.hi < _LEAST_REUSE:
        return
    sliced, weights = ([r for r in reads(graph.body(stage)) if (step in free_variables(r)) == s] for s in (True, False))
    stored = derivation.points([step]) * derivation.bytes(stage.tensor)
    room = site.target.l2 + _MOST_GROWTH * sum(derivation.bytes(read.tensor) for read in sliced)
    if weights and stored <= room:
        usual = max(derivation.bytes(read.tensor) for read in weights) > 2 * derivation.bytes(stage.tensor)
        if site.choose("hoist", (False, True), usual):
            derivation.name(site.sch.get(site.sch.hoist(site.block)).block, site.label and f"{site.label}.steps")
            site.sch.compute_inline(derivation.name(site.identity, None).block)


def batch_time_loop(site: Site) -> None:
    stage, derivation, graph = site.stage, site.derivation, site.derivation.graph
    if not isinstance(form := stage.form, LoopResult) or graph.batch(stage):
        return
    members = [each for each in graph.stages if each.has_nest and form.step in graph.time_loops(each)]
    sites = [derivation.site(each) for each in members]
    results = [each for each in members if isinstance(each.form, LoopResult) and each.form.step is form.step]
    if stage is not results[-1] or any(each.finished or each.dissolves for each in sites):
        return
    extents, depth = [derivation.example(extent) for extent in batch_extents(form)], 0
    while depth < len(extents) and not any(batch_faults(graph, new_batch(stage, [1] * (depth + 1), False))):
        depth += 1
    if (rows := prod(extents[:depth])) == 1:
        return
    lanes = min(site.target.lanes(state.dtype) for state, _ in form.updates)
    cycles = sum(derivation.evaluations(each) * (operations(graph.body(each)) / 2 + 1) for each in members) / lanes
    threads = threads_for(site, cycles, "batch.parallel")
    options = [1 << shift for shift in range((rows - 1).bit_length())]
    usual = _usual_rows(site, members, extents, depth, lanes, threads)
    least = min(usual or rows, ceil_div(lanes, prod(extents[depth:])))
    options = [0, *(count for count in options if count >= least), *[ceil_div(rows, threads)] * (threads > 1)]
    if count := site.choose("batch.size", options, usual and largest_within(sorted(options[1:]) or [0], usual)):
        site.sch.batch(site.block, _block_shape(extents[:depth], count), parallel=threads > 1)
        for each in sites:  # whose loops are shorter now
            derivation.name(each.identity, each.label)


def _usual_rows(site: Site, members: list[Stage], extents: list[int], depth: int, lanes: int, threads: int) -> int:
    """Of a block, or 0 for no blocks. A row is what lies below the `depth` dimensions that may be cut."""
    derivation, graph, form = site.derivation, site.derivation.graph, site.stage.form
    assert isinstance(form, LoopResult)
    rows, share = prod(extents[:depth]), ceil_div(prod(extents[:depth]), threads)
    inside = [each for each in members if not isinstance(each.form, LoopResult)]
    row_bytes = sum(derivation.bytes(each.tensor) for each in inside) / rows
    if any(is_contraction(derivation, each) for each in members):
        fitting = int(max(site.target.l2 / 4 / row_bytes, 8 * _LEAST_REUSE))
        return min(share, fitting) if _LEAST_REUSE <= min(share, fitting) < rows else 0
    # What each step reads or writes afresh should come in long runs.
    streams = any(isinstance(each.form, LoopResult) and each.form.stacked for each in members)
    streams |= any(form.step in free_variables(read) for each in members for read in reads(graph.body(each)))
    if depth == len(extents) and not streams:
        wanted = lanes * max(1, min(_MOST_VECTORS, site.target.registers * 5 // 8 // len(form.updates)))
    else:
        across = any(isinstance(each.form, Scan) for each in members)
        wanted = int(max(site.target.l1 * 0.75 / row_bytes, lanes if across else 1))
    return min(wanted, share) if min(wanted, share) < rows >= threads else 0


def _block_shape(extents: list[int], rows: int) -> list[int]:
    """About as many `rows`, in one run."""
    below = 1
    while len(extents) > 1 and below * extents[-1] <= rows:
        below, extents = below * extents[-1], extents[:-1]
    size = rows // below
    return [*[1] * (len(extents) - 1), size if below == 1 else 1 << size.bit_length() - 1]
