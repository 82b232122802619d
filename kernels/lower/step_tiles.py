r"""Takes a band of rows through several steps of a stencil while it is in the cache. Nothing is computed twice.

A band can do fewer rows in each step, since it lacks its neighbours'. A second phase fills the wedges in between:

    steps ^    1 /    \ 1 /    \ 1 /          for each run of steps:
          |     /  0   \ /  0   \ /             for phase in range(2):
          +------------------------> rows         parallel for band: for t in the run: the stages, on those rows

The edges slope by the stencil's reach from stage to stage. So a stage finds what it reads, and overwrites nothing that
is still to be read, however the stages share their memory.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright.kernels.expr.normal import all_of, holds
from tilewright.kernels.index.affine import ONE, Affine, Var, affine, ceil_div, maximum, minimum
from tilewright.kernels.lower.ir import SERIAL, Body, For, when
from tilewright.kernels.lower.levels import Level, looped
from tilewright.kernels.schedule.graph import StageGraph
from tilewright.kernels.schedule.iteration import counter_value
from tilewright.kernels.schedule.state import PARALLEL, Stage, StepTiles
from tilewright.kernels.schedule.step_tiles import reach, row_loop, slopes


class StepRange(NamedTuple):
    """A range of the steps of the stages' outermost loops."""

    start: Affine
    stop: Affine

    def clipped(self, body: Body, first: Affine, count: Affine) -> Body:
        """`body` has `count` of those steps from `first` on, in one loop unless there is just one."""
        if count == ONE or not body:
            return when(all_of(holds(first - self.start), holds(self.stop - first - 1)), body)
        (loop,) = body
        assert isinstance(loop, For)
        start, stop = maximum(loop.start, self.start - first), minimum(loop.stop, self.stop - first)
        return (For(loop.var, start, stop, SERIAL, loop.body),)


def tiled_steps(
    graph: StageGraph, tiles: StepTiles, stages: Sequence[Stage], write: Callable[[Stage, StepRange], Body]
) -> Body:
    t, count = tiles.step, tiles.step.extent or ONE
    height = max((found[1] for stage in stages if (found := row_loop(stage))), default=1)
    moves = slopes([reach(graph, t, stage, tiles.rows) for stage in stages], height)
    width = max(1, tiles.band // height, 2 * sum(moves) * tiles.steps)
    run, phase = Var("run", ceil_div(count, tiles.steps)), Var("phase", 2)
    band = Var("band", ceil_div(ceil_div(tiles.rows, height), width) + 1)
    first, edge, wedge = counter_value(run) * tiles.steps, affine(band) * width, affine(phase)
    body: Body = ()
    for place, stage in enumerate(stages):
        lag = (affine(t) - first) * sum(moves) + sum(moves[:place])
        start, stop = edge + lag - wedge * lag * 2, edge + width - lag + wedge * (lag * 2 - width)
        body += write(stage, StepRange(start, stop))
    steps = For(t, first, minimum(first + tiles.steps, count), SERIAL, body)
    kinds = {run: SERIAL, phase: SERIAL, band: PARALLEL if tiles.parallel else SERIAL}
    return looped([Level(var, kind, None) for var, kind in kinds.items()], (steps,) if body else ())
