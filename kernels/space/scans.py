"""Scans. The lanes run across another axis, or along the scan itself if its steps compose.

for i.outer:                                          for i:
  for j.outer:                                          for j.outer:
    for j.inner (unrolled), i.inner (vectorized)          for j.inner (vectorized)
"""

from math import prod

from tilewright.kernels.expr.forms import running_total
from tilewright.kernels.expr.nodes import Scan
from tilewright.kernels.expr.recurrences import has_lanes_along
from tilewright.kernels.index.affine import ceil_div
from tilewright.kernels.space.costs import LATENCY, moves, operations, stage_cycles
from tilewright.kernels.space.marks import mark_tile, parallelize, threads_for
from tilewright.kernels.space.site import LoopAxis, Site, present
from tilewright.kernels.target import SHORT_STRIDE

_MOST_OPERATIONS = 400  # in the unrolled part


def tile_scan(site: Site) -> None:
    if not isinstance(form := site.stage.form, Scan):
        return
    site.straighten()
    along = next((axis for axis in site.axes if axis.var is site.stage.tensor.axes[form.axis]), None)
    if along is None:
        return
    others = [axis for axis in site.axes if axis is not along]
    cycles = {"none": max(LATENCY, operations(site.body)) + 0.0}
    cycles |= {f"across{len(others) - place}": _cycles(site, axis, along) for place, axis in enumerate(others)}
    cycles |= {"along": _cycles(site, along, along)} if has_lanes_along(site.stage.body) else {}
    best = min(cycles, key=cycles.__getitem__)
    lanes = site.choose("lanes", [name for name in cycles if cycles[name] <= 3 * cycles[best]], best)
    threads = threads_for(site, max(stage_cycles(site), site.iterations * cycles[lanes]))
    if lanes.startswith("across"):
        _across(site, others[-int(lanes.removeprefix("across"))], along, threads)
    else:
        _along(site, others, along, threads, lanes == "along")


def _cycles(site: Site, vector: LoopAxis, along: LoopAxis) -> float:
    """For one element."""
    accesses = [*site.inputs, site.output]
    work = sum(moves(each.stride(vector.var), site.lanes, abs(each.stride(along.var) or 0) == 1) for each in accesses)
    doubling = (2 if running_total(site.body) else 5) * site.lanes.bit_length()
    work = (work + operations(site.body) + (doubling if vector is along else 0)) / 2
    return (
        max(work, LATENCY if vector.extent <= site.lanes else 0) * ceil_div(vector.extent, site.lanes) / vector.extent
    )


def _along(site: Site, others: list[LoopAxis], along: LoopAxis, threads: int, vectorized: bool) -> None:
    """Several rows at a time are independent chains, which hide each other's latency."""
    rows = None
    if others and not vectorized:
        blocks, rows = site.split(others[-1], site.choose("rows", range(1, min(others[-1].extent, 4) + 1), 4))
        others = present(*others[:-1], blocks)
    elif others and others[-1].exact and site.output.stride(along.var) == others[-1].extent <= SHORT_STRIDE:
        *others, rows = others  # interleaved channels, whose vectors are then stored together
    count = site.choose("vectors", (1, 2, 4), 2) * site.lanes if vectorized else site.choose("unroll", (1, 2, 4), 2)
    steps, inner = site.split(along, count)
    site.arrange([axis.loop for axis in present(*others, steps, inner, rows)])
    parallelize(site, others, threads)
    mark_tile(site, present(None if vectorized else inner, rows), inner if vectorized else None)


def _across(site: Site, vector: LoopAxis, along: LoopAxis, threads: int) -> None:
    """Where the lanes are neighbours, a few steps at a time sweep along the rows. Otherwise squares are transposed."""
    outer = [axis for axis in site.axes if axis is not vector and axis is not along]
    room = max(1, _MOST_OPERATIONS // (operations(site.body) + len(site.inputs) + 1))
    available = ceil_div(vector.extent, site.lanes)
    contiguous = site.output.stride(vector.var) == 1
    counts = [n for n in ((1, 2, 4, 8) if contiguous else (1, 2)) if n == 1 or n <= min(room, available)]
    strips, lanes = site.split(vector, site.lanes * site.choose("vectors", counts, 4 if contiguous else 1))
    within = [axis for axis in outer if site.axes.index(axis) > site.axes.index(along)]  # one step of the scan
    if contiguous and (swept := present(*within, strips)):
        outer = [axis for axis in outer if axis not in within]
        jobs = ceil_div(threads, prod(axis.extent for axis in outer))
        blocks, first = site.split(swept[0], ceil_div(swept[0].extent, jobs)) if jobs > 1 else (None, swept[0])
        depths = [n for n in (1, 2, 4, 8, 16) if n < along.extent] + [along.extent] * along.exact
        sweeps, steps = site.split(along, site.choose("depth", depths or [1], 2))
        outer, inner, unrolled = present(*outer, blocks), present(sweeps, first, *swept[1:], steps), []
    else:
        sides = [n for n in (2, 4, 8, 16) if n <= min(site.lanes, max(room, 4))]
        steps, side = site.split(
            along, 1 if contiguous else site.choose("side", sides or [1], 8 if len(site.inputs) < 3 else 4)
        )
        outer, inner, unrolled = present(*outer, strips), present(steps, side), present(side)
    site.arrange([axis.loop for axis in present(*outer, *inner, lanes)])
    parallelize(site, outer, threads)
    mark_tile(site, unrolled, lanes)
