"""Follows a stage's splits and fuses, between its axes and its final loops."""

from collections.abc import Mapping, Sequence

from tilewright.kernels.index.affine import ONE, ZERO, Affine, Var, affine, ceil_div, recombine
from tilewright.kernels.schedule.state import Fuse, Loop, Split, Stage


def loop_extents(stage: Stage, spatial: Sequence[Affine] | None = None) -> dict[Loop, Affine]:
    """The extent of every loop that the stage ever had, when it computes a box of `spatial` extents, or all."""
    reduced = [axis.extent or ONE for axis in stage.reduce_axes]
    extents = dict(zip(stage.roots, [*(stage.tensor.extents if spatial is None else spatial), *reduced], strict=True))
    for relation in stage.relations:
        if isinstance(relation, Split):
            extents[relation.outer] = ceil_div(extents[relation.parent], relation.factor)
            extents[relation.inner] = relation.factor
        else:
            extents[relation.fused] = extents[relation.outer] * extents[relation.inner]
    return extents


def new_counter(loop: Loop, extent: Affine, reduces: bool | None = None) -> Var:
    return Var(loop.name, extent, "reduce" if (loop.reduces if reduces is None else reduces) else "spatial")


def counter_value(counter: Var) -> Affine:
    """A counter that runs once is zero, which keeps it out of every index."""
    return affine(counter) if counter.hi > 0 else ZERO


def root_values(
    stage: Stage, extents: Mapping[Loop, Affine], counters: Mapping[Loop, Var]
) -> tuple[list[Affine], list[Affine]]:
    """Each root in terms of the final loops' counters, and the guards (`>= 0`) that imperfect splits need."""
    values, guards = all_values(stage, extents, counters)
    return [values[root] for root in stage.roots], guards


def all_values(
    stage: Stage, extents: Mapping[Loop, Affine], counters: Mapping[Loop, Var]
) -> tuple[dict[Loop, Affine], list[Affine]]:
    """The same for every loop that the stage ever had."""
    values = {loop: counter_value(counter) for loop, counter in counters.items()}
    outers = {relation.outer for relation in stage.relations if isinstance(relation, Split)}
    guards = []
    for relation in reversed(stage.relations):
        if isinstance(relation, Split):
            parent = relation.parent
            values[parent] = recombine(values[relation.outer] * relation.factor + values[relation.inner])
            exact = extents[relation.outer] * relation.factor == extents[parent]
            # The outer half of a split can only overrun if the whole does, so the whole's guard serves for both,
            # provided that the whole has one.
            covered = parent in outers and _guarded_above(stage, extents, parent)
            if not exact and not covered:
                guards.append(extents[parent] - values[parent] - 1)
        else:
            values[relation.outer] = values[relation.fused] // extents[relation.inner]
            values[relation.inner] = values[relation.fused] % extents[relation.inner]
    return values, guards


def merged_values(
    stage: Stage, extents: Mapping[Loop, Affine], counters: Mapping[Loop, Var], running: set[Var]
) -> list[Affine]:
    """Like `root_values`, but a loop whose parts are all `running` gets one new counter, which joins `running`."""
    values = {loop: counter_value(counter) for loop, counter in counters.items()}
    whole = {loop for loop, counter in counters.items() if counter in running or counter.hi == 0}
    for relation in reversed(stage.relations):
        if isinstance(relation, Split):
            merged = [relation.parent] if {relation.outer, relation.inner} <= whole else []
            values[relation.parent] = recombine(values[relation.outer] * relation.factor + values[relation.inner])
        else:
            merged = [relation.outer, relation.inner] if relation.fused in whole else []
            values[relation.outer] = values[relation.fused] // extents[relation.inner]
            values[relation.inner] = values[relation.fused] % extents[relation.inner]
        for loop in merged:
            counter = new_counter(loop, extents[loop])
            values[loop] = counter_value(counter)
            whole.add(loop)
            running.add(counter)
    return [values[root] for root in stage.roots]


def loop_values(stage: Stage, extents: Mapping[Loop, Affine]) -> dict[Loop, Affine]:
    """The inverse of `root_values`: each loop in terms of the stage's axes."""
    values = {root: affine(axis) for root, axis in zip(stage.roots, stage.tensor.axes + stage.reduce_axes, strict=True)}
    for relation in stage.relations:
        if isinstance(relation, Fuse):
            values[relation.fused] = values[relation.outer] * extents[relation.inner] + values[relation.inner]
        else:
            values[relation.outer] = values[relation.parent] // relation.factor
            values[relation.inner] = values[relation.parent] % relation.factor
    return values


def _guarded_above(stage: Stage, extents: Mapping[Loop, Affine], loop: Loop) -> bool:
    split = next(r for r in stage.relations if isinstance(r, Split) and r.outer is loop)
    return extents[loop] * split.factor != extents[split.parent]
