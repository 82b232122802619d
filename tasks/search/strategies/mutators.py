"""Mutators: small random changes to a schedule, for evolution."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from random import Random
from typing import Any

from tilewright.kernels.backends import backend_of
from tilewright.kernels.errors import ScheduleError
from tilewright.kernels.schedule.schedule import Schedule
from tilewright.kernels.schedule.state import position_of
from tilewright.kernels.schedule.tilings import divisors
from tilewright.kernels.schedule.trace import Handle, Instruction, Trace
from tilewright.kernels.target import Target
from tilewright.tasks.search.context import TuneContext
from tilewright.tasks.search.points import instantiate, keeping, random_change, replay, resetting
from tilewright.tasks.search.records import MeasureCandidate


class Mutator(ABC):
    """Changes a trace, for `EvolutionarySearch`. A context's `mutator_probs` weights them."""

    def initialize_with_tune_context(self, context: TuneContext) -> None:
        self.context = context

    @abstractmethod
    def apply(self, trace: Trace, rng: Random) -> Trace | None:
        """A changed copy, without postprocessing, or None if nothing can change."""


class MutateDecision:
    """Changes any one named decision and reruns the space, so it also reaches choices that alter the trace's shape."""

    def mutate(self, context: TuneContext, parent: MeasureCandidate, rng: Random) -> MeasureCandidate | None:
        change = random_change(parent, rng)
        return None if change is None else instantiate(context, rng.choice((keeping, resetting))(parent, change))


class MutateTileSize(Mutator):
    """Moves a factor from one level of a perfect tile to another, or steps one size of a `sample_tile`."""

    def apply(self, trace: Trace, rng: Random) -> Trace | None:
        insts = _decided(trace, "sample_perfect_tile", "sample_tile")
        for inst in rng.sample(insts, len(insts)):
            changes = _moved_factors if inst.kind == "sample_perfect_tile" else _stepped_sizes
            if options := list(changes(inst, list(trace.decisions[inst]))):
                return trace.with_decision(inst, rng.choice(options), True)
        return None


class MutateUnroll(Mutator):
    """Redraws a categorical decision that `annotate(block, "unroll", value)` uses."""

    def apply(self, trace: Trace, rng: Random) -> Trace | None:
        settings = [inst.inputs[2] for inst in trace.insts if inst.kind == "annotate" and inst.inputs[1] == "unroll"]
        insts = [inst for inst in _decided(trace, "sample_categorical") if inst.outputs[0] in settings]
        for inst in rng.sample(insts, len(insts)):
            weights = [0 if i == trace.decisions[inst] else weight for i, weight in enumerate(inst.attrs["probs"])]
            if any(weights):
                return trace.with_decision(inst, rng.choices(range(len(weights)), weights)[0], True)
        return None


class MutateComputeLocation(Mutator):
    """Moves a block that `sample_compute_location` placed to another of its legal places."""

    def apply(self, trace: Trace, rng: Random) -> Trace | None:
        insts = _decided(trace, "sample_compute_location")
        for inst in rng.sample(insts, len(insts)):
            others = {each: decision for each, decision in trace.decisions.items() if each is not inst}
            sch = _replayed(self.context, Trace(trace.insts[: trace.insts.index(inst) + 1], others))
            if places := [place for place in sch.choices[-1].options if place != trace.decisions[inst]]:
                return trace.with_decision(inst, rng.choice(places), True)
        return None


class MutateParallel(Mutator):
    """Fuses more or fewer outer loops into the parallel one, for at most `max_jobs_per_core` jobs on each core."""

    def __init__(self, max_jobs_per_core: int = 16) -> None:
        self.max_jobs_per_core = max_jobs_per_core

    def apply(self, trace: Trace, rng: Random) -> Trace | None:
        insts = Trace(trace.insts).simplified(True).insts
        variants = [each for inst in insts if inst.kind == "parallel" for each in self._variants(trace, insts, inst)]
        for variant in rng.sample(variants, len(variants)):
            try:
                _replayed(self.context, variant)
            except ScheduleError:  # a later call needs a loop that is now fused away
                continue
            return variant
        return None

    def _variants(self, trace: Trace, insts: list[Instruction], parallel: Instruction) -> Iterator[Trace]:
        """Each has, in place of the old fuse, a new one over another number of the loops that start there."""
        old = next((i for i in insts if i.kind == "fuse" and i.outputs[0] is parallel.inputs[0]), parallel)
        cut = insts.index(old)
        sch = _replayed(self.context, Trace(insts[:cut], trace.decisions))
        made = zip(insts, sch.trace.insts, strict=False)
        twins = {ours: theirs for a, b in made for ours, theirs in zip(a.outputs, b.outputs, strict=True)}
        first = sch.get(twins[old.inputs[0]])
        position = position_of(sch.stages, first.block)
        loops = sch.get_loops(sch.get_block(position))
        lookups = sch.trace.insts[-2:]
        start = sch.stages[position].loops.index(first)
        fused = Handle("l") if old is parallel else old.outputs[0]
        rest = [Instruction("parallel", (fused,), {}, ())] * (old is parallel) + insts[cut + 1 :]
        for count in range(1, len(loops) - start + 1):
            run = tuple(loops[start : start + count])
            if math.prod(sch.extent(loop) or 1 for loop in run) > self.context.num_threads * self.max_jobs_per_core:
                break
            if count != len(old.inputs):
                changed = [*insts[:cut], *lookups, Instruction("fuse", run, {}, (fused,)), *rest]
                yield Trace(changed, {inst: trace.decisions[inst] for inst in changed if inst in trace.decisions})


def default_mutators(target: Target | str | None = None) -> dict[Mutator, float]:
    """The usual `mutator_probs` for a schedule function."""
    if not backend_of(target).threaded:
        return {MutateTileSize(): 0.9, MutateUnroll(): 0.1}
    return {MutateTileSize(): 0.9, MutateUnroll(): 0.03, MutateComputeLocation(): 0.05, MutateParallel(): 0.02}


def offspring(
    context: TuneContext, mutator: Mutator | MutateDecision, parent: MeasureCandidate, rng: Random
) -> MeasureCandidate | None:
    """None if nothing could change, or if the changed schedule is invalid or rejected."""
    if isinstance(mutator, MutateDecision):
        child = mutator.mutate(context, parent, rng)
        return child if child and child.error is None else None
    trace = mutator.apply(parent.sch.trace, rng)
    return None if trace is None else replay(context, trace, rng.getrandbits(31))


def _decided(trace: Trace, *kinds: str) -> list[Instruction]:
    searched = trace.simplified(True)
    return [inst for inst in searched.insts if inst.kind in kinds and inst in trace.decisions]


def _replayed(context: TuneContext, trace: Trace) -> Schedule:
    sch = Schedule(context.workload, 0)
    trace.apply_to_schedule(sch, True)
    return sch


def _moved_factors(inst: Instruction, tile: list[int]) -> Iterator[list[int]]:
    limit = inst.attrs["max_innermost_factor"]
    for giver, size in enumerate(tile):
        for factor in divisors(size)[1:]:
            for taker in range(len(tile)):
                moved = tile.copy()
                moved[giver] //= factor
                moved[taker] *= factor
                if taker != giver and (limit == -1 or moved[-1] <= max(limit, tile[-1])):
                    yield moved


def _stepped_sizes(inst: Instruction, sizes: list[int]) -> Iterator[list[Any]]:
    for level, (size, listed) in enumerate(zip(sizes, inst.attrs["candidates"], strict=True)):
        below = max((option for option in listed if option < size), default=None)
        above = min((option for option in listed if option > size), default=None)
        for neighbour in filter(None, [below, above if size in listed else None]):  # else it is clamped to the extent
            yield [*sizes[:level], neighbour, *sizes[level + 1 :]]
