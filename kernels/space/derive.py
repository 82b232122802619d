"""Derives a schedule from the expression alone. With every decision at its default, that is the default schedule."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.gpu.lower.build import lower_for_gpu
from tilewright.kernels.gpu.rules.order import GPU_RULES
from tilewright.kernels.schedule.choice import Chooser, following
from tilewright.kernels.schedule.schedule import Schedule
from tilewright.kernels.space.contraction import tile_reduction
from tilewright.kernels.space.derivation import Derivation
from tilewright.kernels.space.elementwise import tile_elementwise
from tilewright.kernels.space.fusion import fuse_blocks, fuse_rows
from tilewright.kernels.space.inlining import fuse_epilogue, inline_cheap_stages
from tilewright.kernels.space.rewrites import rewrite_convolution
from tilewright.kernels.space.site import Site
from tilewright.kernels.space.split_reduction import split_reduction
from tilewright.kernels.space.transpose import tile_transpose
from tilewright.kernels.target import Target

Rule: TypeAlias = Callable[[Site], None]

# Each rule in turn is shown every unfinished stage, consumers first.
RULES: tuple[Rule, ...] = (
    rewrite_convolution,
    split_reduction,  # like a rewrite it starts the stage afresh, so both come first
    inline_cheap_stages,
    fuse_epilogue,  # after inlining, which makes one stage of a chain of them
    fuse_blocks,
    fuse_rows,  # after fuse_blocks, so that it can work within a block
    tile_reduction,  # after fusion, which settles how much of a stage is computed at a time
    tile_transpose,  # after tile_reduction, which adds the stages that pack
    tile_elementwise,  # last, as it takes anything
)


def derive(
    workload: Workload,
    target: Target,
    threads: int,
    chooser: Chooser | None = None,
    *,
    seed: int | None = None,
    rules: Sequence[Rule] | None = None,
    rewrites: bool = False,
) -> Schedule:
    """`chooser` settles the decisions; without one they are drawn from `seed`. `rewrites` permits inexact algebra."""
    derivation = Derivation(Schedule(workload, seed, chooser=chooser), target, threads, rewrites)
    rules = RULES if rules is None else rules
    if target.is_gpu and any(rule in RULES for rule in rules):  # the GPU's take their place, after a user's own
        rules = [*(rule for rule in rules if rule not in RULES), *GPU_RULES]
    for rule in rules:
        for site in derivation.open_sites():
            rule(site)
    if target.is_gpu:
        lower_for_gpu(derivation.sch, target)  # which refuses what is over the device's limits
    return derivation.sch


def default_schedule(workload: Workload, target: Target, threads: int) -> Schedule:
    return derive(workload, target, threads, following({}))
