"""Scatters. Threads fill copies of their own, combined in a fixed order, so that every call gives the same bits."""

from math import prod

from tilewright.kernels.expr.forms import scatter_parts
from tilewright.kernels.expr.nodes import Scatter
from tilewright.kernels.index.affine import ceil_div
from tilewright.kernels.schedule.trace import Handle
from tilewright.kernels.space.costs import operations
from tilewright.kernels.space.marks import mark_tile, parallelize, threads_for
from tilewright.kernels.space.site import LoopAxis, Site, present

_CYCLES_PER_UPDATE = 2
_FEW = 4  # elements or copies, which are unrolled


def copy_scatter(site: Site) -> None:
    """A copy for each thread; and several in turn, so that updates of one element need not wait for each other."""
    stage, derivation = site.stage, site.derivation
    if not isinstance(form := stage.form, Scatter) or form.combine == "set" or not site.reducing:
        return
    bins = derivation.points(stage.tensor.axes[dimension] for dimension in form.dimensions)
    terms, rest = prod(axis.extent for axis in site.reducing), prod(axis.extent for axis in site.spatial)
    most = min(site.threads, terms // (2 * bins), site.reducing[0].extent)  # each copy is cleared and read once
    lanes = site.target.lanes(stage.tensor.dtype)  # `site.lanes` would settle the body, and inlining is still to come
    threads = threads_for(site, terms * rest * _CYCLES_PER_UPDATE / min(rest, lanes), "copies.parallel")
    if threads > 1 and most > 1 and (copies := site.choose("copies", {1, ceil_div(most, 2), most}, most)) > 1:
        axis = site.reducing[0]
        parts = site.sch.split(axis.loop, [copies, None])[0]
        site, terms = _factored(site, parts, "parts"), terms // copies
    small = rest == 1 and _FEW * derivation.bytes(stage.tensor) <= site.target.l1 and terms >= 64 * bins
    given = all(source.body is None for source in stage.sources)  # else positions are better computed in vectors
    if small and (turns := site.choose("turns", (1, 2, _FEW), 1 + given)) > 1 and site.reducing[-1].extent > turns:
        _factored(site, site.sch.split(site.reducing[-1].loop, [None, turns])[1], "turns")


def _factored(site: Site, loop: Handle, name: str) -> Site:
    partial = site.sch.get(site.sch.rfactor(loop))
    site.derivation.name(site.identity, None)
    return site.derivation.name(partial.block, site.label and f"{site.label}.{name}")


def tile_scatter(site: Site) -> None:
    """The lanes run along the rows that are scattered, or else work out the positions of several terms at once."""
    if not isinstance(site.stage.form, Scatter):
        return
    site.straighten()
    last = site.spatial[-1] if site.spatial else None
    rows = last if last and site.output.stride(last.var) == 1 and last.extent >= _FEW else None
    inner = [axis for axis in site.spatial if axis is not rows and _is_interleaved(site, axis)]
    outer = [axis for axis in site.spatial if axis is not rows and axis not in inner]
    threads = threads_for(site, site.iterations * _CYCLES_PER_UPDATE / (site.lanes if rows else 1))
    terms, lanes = list(site.reducing), None
    if rows:
        available = ceil_div(rows.extent, site.lanes)
        steps, lanes = site.split(
            rows, site.lanes * site.choose("vectors", {1, *(min(available, n) for n in (2, 4, 8))}, 4)
        )
        if steps and (jobs := ceil_div(threads, prod(axis.extent for axis in outer))) > 1:
            blocks, steps = site.split(steps, ceil_div(steps.extent, jobs))
            outer += present(blocks)
        terms += present(steps)
    elif terms:
        positions, _ = scatter_parts(site.body)
        pays = not inner and sum(map(operations, positions)) > 2 * len(positions)  # more than a conversion
        vectorized = site.choose("vectorize", (False, True), pays)
        steps, some = site.split(terms[-1], site.lanes if vectorized else site.choose("unroll", (1, 2, 4, 8), 4))
        terms[-1:] = present(steps)
        inner, lanes = (inner, some) if vectorized else (present(some, *inner), None)
    site.arrange([axis.loop for axis in present(*outer, *terms, *inner, lanes)])
    parallelize(site, outer, threads)
    mark_tile(site, inner, lanes)


def _is_interleaved(site: Site, axis: LoopAxis) -> bool:
    """Whether it is short, and neighbouring elements of the result or of an input differ in it."""
    near = any(access.stride(axis.var) == 1 for access in (site.output, *site.inputs))
    return axis.exact and axis.extent <= _FEW and near
