"""Algebraic rewrites, which let an input reach outputs that do not depend on it. They are offered only if permitted."""

from math import prod

from tilewright.kernels.expr.nodes import Var
from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.schedule.state import Stage, initial_stages
from tilewright.kernels.schedule.winograd import POINTS, as_convolution
from tilewright.kernels.space.site import Site

_LEAST_CHANNELS = 8  # with fewer, the transforms cost more than the products that they save


def possible_rewrites(workload: Workload) -> tuple[str, ...]:
    """The names of those that the rules would offer."""
    return ("winograd",) if any(map(_suits_winograd, initial_stages(workload))) else ()


def rewrite_convolution(site: Site) -> None:
    derivation = site.derivation
    if derivation.rewrites and _suits_winograd(site.stage) and (tile := site.choose("winograd", (0, *POINTS), 0)):
        label = f"{site.label}.winograd{tile}"
        for number, added in enumerate(site.sch.rewrite(site.block, "winograd", tile)):
            derivation.name(site.sch.get(added).block, f"{label}.{number}")
        derivation.name(site.identity, label)


def _suits_winograd(stage: Stage) -> bool:
    def size(axes: tuple[Var, ...]) -> float:
        return prod(axis.hi + 1 for axis in axes)

    conv = as_convolution(stage)
    return conv is not None and min(size(conv.channels), size(conv.features)) >= _LEAST_CHANNELS
