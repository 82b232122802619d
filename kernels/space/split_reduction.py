"""Gives threads parts of a long reduction that has too few results to share out."""

from tilewright.kernels.index.affine import ceil_div
from tilewright.kernels.schedule.tilings import divisors
from tilewright.kernels.space.site import Site

_LEAST_STEPS = 1 << 16
_LEAST_STEPS_PER_PART = 256
_RESULTS_PER_TILE = 256


def split_reduction(site: Site) -> None:
    stage, derivation = site.stage, site.derivation
    results, terms = derivation.points(stage.tensor.axes), derivation.points(stage.reduce_axes)
    tiled = len(stage.sources) > 1  # one register tile then takes many results
    if site.threads == 1 or not stage.reducer or results > site.threads * (_RESULTS_PER_TILE if tiled else 4):
        return
    if results * terms < _LEAST_STEPS or terms < site.threads * _LEAST_STEPS_PER_PART:
        return
    few = results < 2 * site.threads or (tiled and terms > 64 * results)
    if not site.choose("split", (False, True), few):
        return
    axis = next((axis for axis in site.reducing if axis.extent >= site.threads), site.reducing[0])
    step = ceil_div(axis.extent, site.threads)
    if axis.exact:  # whole parts need no guard
        step = next((d for d in reversed(divisors(axis.extent)) if step / 4 < d <= step), step)
    parts, _ = site.split(axis, step)
    if parts is not None:
        partial = site.sch.get(site.sch.rfactor(parts.loop))
        derivation.name(partial.block, site.label and f"{site.label}.parts")
        derivation.name(site.identity, None)
