"""Whatever has no long reduction: elementwise stages, stencils, small windows, transposes and packing."""

from math import prod

from tilewright.kernels.space.costs import SHORT_STRIDE, moves, operations, stage_cycles
from tilewright.kernels.space.site import Axis, Site, present
from tilewright.kernels.space.strides import tested_variables
from tilewright.kernels.space.threads import share, threads_for

_CACHE_LINE = 64
_LARGEST_BLOCK = 256  # elements along either side
_MOST_CASES = 64
_MOST_OPERATIONS = 400  # in the unrolled part
_PREFETCH_BYTES = (0, 1024, 2048, 4096)


def tile_transpose(site: Site) -> None:
    """Where one access runs along an axis and another across it, squares of elements are turned in registers."""
    if site.stage.reducer:
        return
    site.straighten()
    if not site.spatial:
        return
    vector = _vector_axis(site)
    across = [access for access in site.inputs if abs(access.stride(vector.var) or 0) > SHORT_STRIDE]
    across += [site.output] if site.output.stride(vector.var) != 1 else []
    row = next((axis for axis in site.spatial for access in across if access.stride(axis.var) == 1), None)
    if row is None or row is vector or _case_axes(site):
        return
    threads = threads_for(site, 2 * stage_cycles(site))
    line = _CACHE_LINE * site.lanes // site.target.vector_bytes  # in elements
    side = site.choose("side", [n for n in (2, 4, 8, 16) if min(4, site.lanes) <= n <= line], line)
    row_tiles, rows = site.split(row, side)
    vectors, lanes = site.split(vector, site.lanes)
    # A packed copy follows what it reads, since what it writes stays in the cache.
    packs = site.label is None
    high = site.choose("height", _powers_of_two(_LARGEST_BLOCK // side), _LARGEST_BLOCK if packs else 1)
    wide = site.choose("width", _powers_of_two(_LARGEST_BLOCK // site.lanes), 1 if packs else _LARGEST_BLOCK)
    row_blocks, row_tiles = site.split(row_tiles, high) if row_tiles else (None, None)
    vector_blocks, vectors = site.split(vectors, wide) if vectors else (None, None)
    outer = [axis for axis in site.spatial if axis is not vector and axis is not row]
    outer += present(row_blocks, vector_blocks)
    follows_reads = site.choose("follow", ("reads", "writes"), "reads" if packs else "writes") == "reads"
    middle = present(vectors, row_tiles) if follows_reads else present(row_tiles, vectors)
    site.arrange([axis.loop for axis in present(*outer, *middle, rows, lanes)])
    share(site, outer or middle, threads)
    _finish(site, present(rows), lanes)


def tile_elementwise(site: Site) -> None:
    """Vectors along one axis. Several rows at a time let a stencil's overlapping reads share registers."""
    site.straighten()
    vector = _vector_axis(site) if site.spatial else None
    threads = threads_for(site, stage_cycles(site))
    work = operations(site.body) + len(site.inputs) + 1
    window = site.reducing if all(axis.exact for axis in site.reducing) else []
    while window and prod(axis.extent for axis in window) * work > _MOST_OPERATIONS:
        window = window[1:]
    if window and any(None in access.strides.values() for access in site.inputs):
        window = window if site.choose("unroll", (False, True), False) else []
    room = max(1, _MOST_OPERATIONS // (work * prod(axis.extent for axis in window)))
    cases = [axis for axis in _case_axes(site) if axis is not vector]
    room = 1 if cases else room
    outer = [axis for axis in site.spatial if axis is not vector and axis not in cases]
    if site.label is None and site.inputs:  # a copy reads in order; what it writes stays in the cache
        outer.sort(key=lambda axis: -abs(site.inputs[0].stride(axis.var) or 0))
    steps = lanes = rows = None
    if vector:
        available = -(-vector.extent // site.lanes)
        counts = {count for count in (1, 2, 4, 8) if count <= min(room, available)}
        counts |= {available} if vector.exact and available <= min(room, 8) else set()
        count = site.choose("vectors", counts, available if available in counts else 4 if work < 16 else 2)
        steps, lanes = site.split(vector, count * site.lanes)
        if outer and not cases and _rows_overlap(site, outer[-1]):
            most = min(outer[-1].extent, 8, max(1, 4 * room // count), site.target.registers // (2 * count))
            blocks, rows = site.split(outer[-1], site.choose("rows", range(1, max(1, most) + 1), min(4, 8 // count)))
            outer[-1:] = present(blocks)
    order = present(*outer, steps, *site.reducing, *cases, rows, lanes)
    site.arrange([axis.loop for axis in order], only_if_needed=[*site.axes[:-1], *present(steps, lanes)] == order)
    shared = outer if prod(axis.extent for axis in outer) >= 4 * threads else present(*outer, steps)
    left = share(site, shared, threads)
    _finish(site, present(*window, *cases, rows), lanes)
    if site.label and vector and not site.outer and site.stage.at is None and (left or steps):
        _prefetch(site, vector, steps, lanes, steps is not None and (steps not in shared or steps.loop in left))


def _vector_axis(site: Site) -> Axis:
    """The one along which the accesses are cheapest, counting the lanes that a short axis leaves empty."""

    def cost(axis: Axis) -> float:
        others = [other.var for other in site.spatial if other is not axis and not site.reducing]
        total = operations(site.body) * prod(each.extent for each in site.reducing) + 0.0
        for weight, access in [(1.5, site.output), *((1, access) for access in site.inputs)]:
            total += weight * moves(access.stride(axis.var), site.lanes, any(access.stride(v) == 1 for v in others))
        return total * -(-axis.extent // site.lanes) / axis.extent

    cases = _case_axes(site)
    return min(reversed(site.spatial), key=lambda axis: (axis in cases, cost(axis)))


def _case_axes(site: Site) -> list[Axis]:
    """Short axes that only pick among formulas on the same reads. Unrolled, they share the reads and test nothing."""
    tested = tested_variables(site.body)
    cases = [a for a in site.spatial if a.exact and a.var in tested and not any(i.uses(a.var) for i in site.inputs)]
    return cases if site.inputs and prod(axis.extent for axis in cases) <= _MOST_CASES else []


def _powers_of_two(limit: int) -> list[int]:
    return [1 << shift for shift in range(max(1, limit).bit_length())]


def _rows_overlap(site: Site, row: Axis) -> bool:
    """Whether neighbouring rows read some of the same elements."""
    moving = [access for access in site.inputs if access.uses(row.var)]
    in_window = any(access.stride(axis.var) not in (0, 1) for access in moving for axis in site.reducing)
    return in_window or len({access.tensor for access in moving}) < len(moving)


def _finish(site: Site, unrolled: list[Axis], lanes: Axis | None) -> None:
    for axis in unrolled:
        site.sch.unroll(axis.loop)
    if lanes:
        site.sch.vectorize(lanes.loop)
    large = site.output.bytes > site.target.l2 and site.derivation.graph.result(site.stage).is_output
    if large and lanes and site.choose("stream", (False, True), site.output.bytes >= site.target.l3):
        site.sch.annotate(site.block, "stream", 1)
    site.finished = True


def _prefetch(site: Site, vector: Axis, steps: Axis | None, lanes: Axis | None, own_loop: bool) -> None:
    distant = [a.tensor for a in site.inputs if a.bytes > site.target.l2 and a.stride(vector.var) == 1]
    if steps and lanes and own_loop and distant and (ahead := site.choose("prefetch", _PREFETCH_BYTES, 0)):
        for tensor in dict.fromkeys(distant):
            step_bytes = lanes.extent * site.target.vector_bytes // site.lanes
            site.sch.prefetch(site.block, tensor, steps.loop, max(1, ahead // step_bytes))
