"""Follows a stage's splits and fuses, between its axes and its final loops."""

from collections.abc import Mapping, Sequence

from tilewright.kernels.expr.nodes import LoopResult, Scatter
from tilewright.kernels.index.affine import ONE, ZERO, Affine, Var, affine, ceil_div, recombine
from tilewright.kernels.schedule.state import Fuse, Loop, Reverse, Split, Stage


def loop_extents(stage: Stage, spatial: Sequence[Affine] | None = None) -> dict[Loop, Affine]:
    """The extent of every loop that the stage ever had, when it computes a box of `spatial` extents, or all."""
    reduced = [axis.extent or ONE for axis in stage.reduce_axes]
    if spatial is None and (patch := stage.patch):
        spatial = [span.extent for span in patch.box]
    extents = dict(zip(stage.roots, [*(stage.tensor.extents if spatial is None else spatial), *reduced], strict=True))
    for relation in stage.relations:
        if isinstance(relation, Split):
            extents[relation.outer] = ceil_div(extents[relation.parent], relation.factor)
            extents[relation.inner] = relation.factor
        elif isinstance(relation, Reverse):
            extents[relation.child] = extents[relation.parent]
        else:
            extents[relation.fused] = extents[relation.outer] * extents[relation.inner]
    return extents


def new_counter(loop: Loop, extent: Affine, reduces: bool | None = None) -> Var:
    if reduces is None and loop.ordered and not loop.reduces:
        return Var(loop.name, extent, "scan")
    return Var(loop.name, extent, "reduce" if (loop.reduces if reduces is None else reduces) else "spatial")


def counter_value(counter: Var) -> Affine:
    """A counter that runs once is zero, which keeps it out of every index."""
    return affine(counter) if counter.hi > 0 else ZERO


def root_values(
    stage: Stage, extents: Mapping[Loop, Affine], counters: Mapping[Loop, Var]
) -> tuple[list[Affine], list[Affine]]:
    """Each root in terms of the final loops' counters, and the guards (`>= 0`) that imperfect splits need."""
    values = all_values(stage, extents, counters)
    splits = [relation for relation in reversed(stage.relations) if isinstance(relation, Split)]
    imperfect = [split for split in splits if extents[split.outer] * split.factor != extents[split.parent]]
    # The outer half of a split can only overrun if the whole does, so the whole's guard serves for both.
    covered = {split.outer for split in imperfect}
    guards = [extents[split.parent] - values[split.parent] - 1 for split in imperfect if split.parent not in covered]
    return [values[root] for root in stage.roots], guards


def all_values(
    stage: Stage, extents: Mapping[Loop, Affine], counters: Mapping[Loop, Var], running: set[Var] | None = None
) -> dict[Loop, Affine]:
    """Every loop that the stage ever had, in terms of the final loops' counters.

    Given `running`, a loop whose parts are all in it gets one new counter instead, which is added to it.
    """
    values = {loop: counter_value(counter) for loop, counter in counters.items()}
    match stage.form:  # the roots that have no loop
        case Scatter(dimensions=dimensions):
            values |= {stage.roots[dimension]: ZERO for dimension in dimensions}
        case LoopResult(step, stacked=True):
            values[stage.roots[0]] = counter_value(step)
    whole = {loop for loop, each in counters.items() if running is not None and (each in running or each.hi == 0)}
    for relation in reversed(stage.relations):
        if running is not None and whole.issuperset(relation.made):
            for loop in relation.replaced:
                counter = new_counter(loop, extents[loop])
                values[loop] = counter_value(counter)
                whole.add(loop)
                running.add(counter)
        elif isinstance(relation, Split):
            values[relation.parent] = recombine(values[relation.outer] * relation.factor + values[relation.inner])
        elif isinstance(relation, Reverse):
            values[relation.parent] = extents[relation.parent] - values[relation.child] - 1
        else:
            values[relation.outer], values[relation.inner] = divmod(values[relation.fused], extents[relation.inner])
    return values


def loop_values(stage: Stage, extents: Mapping[Loop, Affine]) -> dict[Loop, Affine]:
    """The inverse of `root_values`: each loop in terms of the stage's axes."""
    values = {root: affine(axis) for root, axis in zip(stage.roots, stage.all_axes, strict=True)}
    for relation in stage.relations:
        if isinstance(relation, Fuse):
            values[relation.fused] = values[relation.outer] * extents[relation.inner] + values[relation.inner]
        elif isinstance(relation, Reverse):
            values[relation.child] = extents[relation.parent] - values[relation.parent] - 1
        else:
            values[relation.outer], values[relation.inner] = divmod(values[relation.parent], relation.factor)
    return values


def ordered_loops(stage: Stage) -> list[Loop]:
    """Those whose order matters, in that order."""
    loops = [root for root in stage.roots if root.ordered]
    for relation in stage.relations:
        if relation.replaced[0].ordered:
            place = loops.index(relation.replaced[0])
            loops[place : place + len(relation.replaced)] = relation.made
    return loops
