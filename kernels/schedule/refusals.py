"""Refusing a primitive, with the loop nest and a way out."""

from collections.abc import Iterable
from textwrap import indent

from tilewright.kernels.errors import ScheduleError
from tilewright.kernels.schedule.printing import format_stages
from tilewright.kernels.schedule.state import Block, Loop, Stage, Stages, stage_of


def refusal(stages: Stages, verb: str, subject: Block | Loop, cause: str, remedy: str) -> ScheduleError:
    """Reads "cannot VERB SUBJECT: CAUSE."; the nest is drawn from `stages`, the state before the call."""
    block, loop = (subject.block, subject) if isinstance(subject, Loop) else (subject, None)
    named = f"loop {loop.name} of stage {block.name}" if loop else f"stage {block.name}"
    return ScheduleError(
        f"cannot {verb} {named}: {cause}.", remedy, lambda: indent(format_stages(stages, block, loop), "    ")
    )


def owner_of(stages: Stages, loop: Loop, verb: str) -> Stage:
    """The stage in whose final nest `loop` stands."""
    stage = computed_stage(stages, loop.block, verb)
    if loop not in stage.loops:
        remedy = f"Use one of the stage's present loops ({names(stage.loops)}), which get_loops returns."
        raise refusal(stages, verb, loop, "it has been split, fused or factored away", remedy)
    return stage


def computed_stage(stages: Stages, block: Block, verb: str) -> Stage:
    """The block's stage, which must have loops of its own."""
    stage = stage_of(stages, block)
    if stage.body is None:
        raise refusal(stages, verb, block, "it is an input", "Schedule a stage that reads it, or cache_read it.")
    if not stage.has_nest:
        raise refusal(stages, verb, block, "it is inlined and has no loops", "Call compute_root on it first.")
    return stage


def names(loops: Iterable[Loop]) -> str:
    return ", ".join(loop.name for loop in loops) or "none"
