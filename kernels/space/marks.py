"""Marks on loops that are already in order: threads, the register tile, streaming stores and prefetches."""

from collections.abc import Iterable, Sequence

from tilewright.kernels.expr.dtypes import DTYPES
from tilewright.kernels.schedule.trace import Handle
from tilewright.kernels.space.site import LoopAxis, Site

_CYCLES_WORTH_SHARING = 12_000
_JOBS_PER_THREAD = 8  # enough to even out


def threads_for(site: Site, cycles: float, decision: str = "parallel") -> int:
    """How many threads the stage is planned for: 1 if it runs inside another's loops, or is not to be shared."""
    if site.threads == 1 or site.stage.at is not None or site.outer or site.derivation.graph.batch(site.stage):
        return 1
    if not _CYCLES_WORTH_SHARING / 16 < cycles < _CYCLES_WORTH_SHARING * 16:
        return site.threads if cycles > _CYCLES_WORTH_SHARING else 1
    return site.threads if site.choose(decision, (False, True), cycles > _CYCLES_WORTH_SHARING) else 1


def parallelize(site: Site, outermost: Sequence[LoopAxis], threads: int, whole: bool = False) -> list[Handle]:
    """Fuses as many of the neighbouring loops as the threads need, or all, and parallelizes them. Gives the loops."""
    loops = [axis.loop for axis in outermost]
    if threads == 1 or not loops:
        return loops
    taken, jobs = 0, 1
    while taken < len(loops) and (whole or jobs < threads * _JOBS_PER_THREAD):
        taken, jobs = taken + 1, jobs * outermost[taken].extent
    fused = site.sch.fuse(*loops[:taken]) if taken > 1 else loops[0]
    site.sch.parallel(fused)
    return [fused, *loops[taken:]]


def mark_tile(site: Site, unrolled: Iterable[LoopAxis], lanes: LoopAxis | None) -> None:
    """Finishes the stage with a tile of vectors in registers."""
    for axis in unrolled:
        site.sch.unroll(axis.loop)
    if lanes:
        site.sch.vectorize(lanes.loop)
    site.finished = True


def stream_large_output(site: Site) -> None:
    """Offers to write vectors past the caches."""
    large = site.output.bytes > site.target.l2 and site.derivation.graph.result(site.stage).is_output
    if large and not site.stage.patch and site.choose("stream", (False, True), site.output.bytes >= site.target.l3):
        site.sch.annotate(site.block, "stream", 1)


def prefetch_large_inputs(site: Site, steps: LoopAxis, width: int, distances: Sequence[int]) -> None:
    """Offers to fetch, some `distances` in bytes ahead, what each of the `steps` reads `width` elements of."""
    distant = [a.tensor for a in site.inputs if a.bytes > site.target.l2 and a.stride(steps.var) == 1]
    if distant and site.stage.at is None and (ahead := site.choose("prefetch", distances, 0)):
        for tensor in dict.fromkeys(distant):
            site.sch.prefetch(site.block, tensor, steps.loop, max(1, ahead // (width * DTYPES[tensor.dtype].bytes)))
