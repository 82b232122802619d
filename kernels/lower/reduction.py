"""Reductions accumulate in registers.

for k.outer:                            # a reduction loop outside the tile goes through memory
  for i.outer:
    total[:] = 0                        # a register for each unrolled iteration and vector
    for k.inner:
      for i.inner (unrolled), j (vectorized): total[i.inner, j] += ...
    if k.outer is not the first: total[:] += C[...]
    C[...] = epilogue(total[:]) if k.outer is the last else total[:]
"""

from collections.abc import Sequence

from tilewright.kernels.expr.dtypes import identity
from tilewright.kernels.expr.nodes import COMBINER, Binary, Buffer, Const, Expr, Load, Select, Unary
from tilewright.kernels.expr.normal import FALSE, all_of, fold, holds, negate
from tilewright.kernels.expr.walk import paths_to_nodes, replace
from tilewright.kernels.index.affine import ZERO, affine
from tilewright.kernels.instructions import inner_sum, terms_of
from tilewright.kernels.lower.ir import ACROSS, Body, Tile, when
from tilewright.kernels.lower.levels import Level, looped
from tilewright.kernels.lower.statements import Iteration, assign, guarded, involving, tile_buffer
from tilewright.kernels.lower.summation import Carry, in_blocks
from tilewright.kernels.schedule.state import VECTORIZED


class ReductionTile:
    """The levels from `start` on make up the tile; `outside` are the reducing ones above it."""

    def __init__(self, iteration: Iteration, start: int) -> None:
        stage, levels = iteration.nest.stage, iteration.levels
        assert stage.reducer is not None
        self._iteration, self._dtype, self._combiner = iteration, stage.tensor.dtype, COMBINER[stage.reducer]
        self._identity = Const(identity(stage.reducer, self._dtype), self._dtype)
        self._outside = [level for level in levels[:start] if level.reduces and level.var.hi > 0]
        first = next((place for place in range(start, len(levels)) if levels[place].reduces), start)
        self._leading, self._inside = levels[start:first], levels[first:]
        reducing = {level.var for level in levels if level.reduces}
        self._term_guards, self.element_guards = involving(iteration.guards, reducing)
        self.decomposed = stage.init_at is not None and bool(self._outside)
        self.carry = Carry(stage, self._outside, iteration.element)
        # Between the steps of an outside loop a total waits in its element, unless an epilogue changes the type.
        self.unfinished = element = iteration.element
        if self._outside and element.dtype != self._dtype:
            self.unfinished = Load(Buffer(f"{stage.name}.unfinished", self._dtype, element.buffer.size), element.index)

    def clear(self, levels: Sequence[Level]) -> Body:
        """Writes the starting value to the elements that `levels` cover."""
        spatial = [level for level in levels if not level.reduces]
        return self._each(spatial, assign(self.unfinished, self._identity))

    def tile(self) -> Body:
        spatial = [level for level in self._inside if not level.reduces]
        # Each vector of a vectorized reduction has partial results of its own, so that they need not wait for another.
        partial = [level for level in self._inside if level.reduces and level.static and level.loop is None]
        accumulator = total = self._registers("partial", spatial + partial)
        body = self._each(spatial + partial, assign(accumulator, self._identity))
        body += self._each(spatial, self._iteration.prefetches(of_result=True)) + self._accumulate(accumulator)
        if partial:
            total = self._registers("total", spatial)
            combined = Unary(ACROSS + self._combiner, self._across_vectors(accumulator, partial), self._dtype)
            body += self._each(spatial + partial[-1:], assign(total, combined))
        return looped(self._leading, body + self._write_back(total, spatial))

    def _accumulate(self, accumulator: Load) -> Body:
        lanes = {level.var for level in self._inside if level.kind == VECTORIZED}
        of_lanes, of_vectors = involving(self._term_guards, lanes)
        levels, guards = self._inside, [*self.element_guards, *of_vectors]
        start = max((place + 1 for place, level in enumerate(levels) if not level.static), default=0)
        middle = next(
            (place for place in range(start, len(levels)) if levels[place].var in accumulator.index.variables), start
        )
        term, steps = self._iteration.term, list[Body]()
        if not of_lanes and (inner := inner_sum(term)) and not all(paths_to_nodes(term)[inner]):
            # The whole tile takes each of an inner sum's terms in turn, so that none waits for the one before.
            running = tile_buffer(f"{self._iteration.nest.stage.name}.inner", inner.dtype, levels[middle:])
            first, *others = terms_of(inner)
            steps = [
                assign(running, first),
                *(assign(running, Binary("+", running, each, inner.dtype)) for each in others),
            ]
            term = replace(term, {inner: running})
        value = fold(Select(all_of(*map(holds, of_lanes)), self._combine(accumulator, term), accumulator, self._dtype))
        steps.append(self._iteration.prefetches(of_result=False) + assign(accumulator, value))
        tile = tuple(each for step in steps for each in looped(levels[middle:], guarded(guards, step)))
        body = looped(levels[:start], (Tile(looped(levels[start:middle], tile)),))
        return in_blocks(self._iteration.nest.stage, levels, accumulator, body)

    def _write_back(self, total: Load, spatial: list[Level]) -> Body:
        element, counters = self.unfinished, [affine(level.var) for level in self._outside]
        first = FALSE if self.decomposed else holds(-sum(counters, ZERO))
        first = self.carry.opens_block if self.carry.needed else first
        last = all_of(*(holds(affine(level.var) - level.extent + 1) for level in self._outside))
        resume = when(negate(first), self._each(spatial, assign(total, self._combine(element, total))))
        if self.carry.needed:
            resume += self.carry.close_block(total, lambda body: self._each(spatial, body))
        keep = self._each(spatial, assign(element, total))
        if self._outside and self._iteration.nest.epilogue is None:
            return resume + keep
        return resume + when(last, self._each(spatial, self._iteration.finish(total)), keep)

    def _across_vectors(self, accumulator: Load, partial: list[Level]) -> Expr:
        vector = partial[0].var
        count = int(vector.hi) + 1 if len(partial) > 1 else 1
        values: list[Expr] = [
            Load(accumulator.buffer, accumulator.index.substitute({vector: affine(n)} if count > 1 else {}))
            for n in range(count)
        ]
        while len(values) > 1:
            values = [*values[2:], self._combine(values[0], values[1])]
        return values[0]

    def _registers(self, name: str, levels: list[Level]) -> Load:
        return tile_buffer(f"{self._iteration.nest.stage.name}.{name}", self._dtype, levels)

    def _each(self, levels: Sequence[Level], body: Body) -> Body:
        return looped(levels, guarded(self.element_guards, body))

    def _combine(self, left: Expr, right: Expr) -> Expr:
        return Binary(self._combiner, left, right, self._dtype)
