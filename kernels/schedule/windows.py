"""Sliding windows: a placed stage whose region moves on with its loop, and overlaps with that of the step before."""

from typing import NamedTuple

from tilewright.kernels.index.affine import ONE, ZERO, Affine, Var, affine, minimum
from tilewright.kernels.schedule.regions import Nest
from tilewright.kernels.schedule.state import UNROLLED


class SlidingWindow(NamedTuple):
    """`rows` along `dimension`, which begin at `origin` and move on by `step` with each count of `counter`."""

    dimension: int
    counter: Var
    origin: Affine
    step: int
    rows: int

    def is_new(self, index: Affine) -> Affine:
        """At least zero unless the step before has computed that row."""
        count = affine(self.counter)
        return index - self.origin - count * self.step - minimum(count, ONE) * (self.rows - self.step)

    def place(self, index: Affine) -> Affine:
        """A new row takes the place of one that has left the window."""
        return (index - self.origin) % self.rows


def window_of(nest: Nest) -> SlidingWindow | None:
    stage = nest.stage
    if stage.placement != "before" or stage.at is None or stage.form:
        return None
    counter = nest.outer[stage.at]
    moving = [dimension for dimension, span in enumerate(nest.region) if counter in span.start.variables]
    if len(moving) != 1 or nest.graph.by_block[stage.at.block].marks.get(stage.at) not in (None, UNROLLED):
        return None
    start, extent = nest.region[moving[0]]
    step, rows = start.stride(counter) or 0, extent.constant or 0
    return SlidingWindow(moving[0], counter, start.substitute({counter: ZERO}), step, rows) if 0 < step < rows else None
