"""What several rules do last, once the loops are in order."""

from collections.abc import Iterable, Sequence

from tilewright.kernels.expr.dtypes import DTYPES
from tilewright.kernels.space.site import Axis, Site


def mark_tile(site: Site, unrolled: Iterable[Axis], lanes: Axis | None) -> None:
    """Finishes the stage with a tile of vectors in registers."""
    for axis in unrolled:
        site.sch.unroll(axis.loop)
    if lanes:
        site.sch.vectorize(lanes.loop)
    site.finished = True


def stream_large_output(site: Site) -> None:
    """Offers to write vectors past the caches."""
    large = site.output.bytes > site.target.l2 and site.derivation.graph.result(site.stage).is_output
    if large and site.choose("stream", (False, True), site.output.bytes >= site.target.l3):
        site.sch.annotate(site.block, "stream", 1)


def prefetch_large_inputs(site: Site, steps: Axis, width: int, distances: Sequence[int]) -> None:
    """Offers to fetch, some `distances` in bytes ahead, what each of the `steps` reads `width` elements of."""
    distant = [a.tensor for a in site.inputs if a.bytes > site.target.l2 and a.stride(steps.var) == 1]
    if distant and site.stage.at is None and (ahead := site.choose("prefetch", distances, 0)):
        for tensor in dict.fromkeys(distant):
            site.sch.prefetch(site.block, tensor, steps.loop, max(1, ahead // (width * DTYPES[tensor.dtype].bytes)))
