"""Sharing a stage's outer loops among threads."""

from collections.abc import Sequence

from tilewright.kernels.schedule.trace import Handle
from tilewright.kernels.space.site import Axis, Site

_CYCLES_WORTH_SHARING = 12_000
_JOBS_PER_THREAD = 8  # enough to even out


def threads_for(site: Site, cycles: float, decision: str = "parallel") -> int:
    """How many threads the stage is planned for: 1 if it runs inside another's loops, or is not to be shared."""
    if site.threads == 1 or site.stage.at is not None or site.outer:
        return 1
    if not _CYCLES_WORTH_SHARING / 16 < cycles < _CYCLES_WORTH_SHARING * 16:
        return site.threads if cycles > _CYCLES_WORTH_SHARING else 1
    return site.threads if site.choose(decision, (False, True), cycles > _CYCLES_WORTH_SHARING) else 1


def share(site: Site, outermost: Sequence[Axis], threads: int, whole: bool = False) -> list[Handle]:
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
