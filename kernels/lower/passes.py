"""The steps from a schedule to the program that the code generator reads."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from tilewright.kernels.lower.build import build_loops
from tilewright.kernels.lower.ir import Body, LoopProgram, Routine
from tilewright.kernels.lower.partition import partition_loops
from tilewright.kernels.lower.specialize import specialize_tiles
from tilewright.kernels.platform.forking import no_fork
from tilewright.kernels.schedule.schedule import Schedule
from tilewright.kernels.target import Target

Pass: TypeAlias = Callable[[Body], Body]

# Unrolled and vector loops stay loops to the end: the code generator expands them as it writes, which is far quicker
# than building and simplifying every copy.
PASSES: tuple[Pass, ...] = (
    specialize_tiles,
    partition_loops,  # after specialize_tiles, whose cases it moves out of the loops
)


def lower(schedule: Schedule, target: Target) -> LoopProgram:
    with no_fork:
        program = build_loops(schedule, target)
    for run_pass in PASSES:
        program = replace(program, prepare=_apply(run_pass, program.prepare), run=_apply(run_pass, program.run))
    return program


def _apply(run_pass: Pass, routine: Routine) -> Routine:
    return replace(routine, steps=tuple(map(run_pass, routine.steps)))
