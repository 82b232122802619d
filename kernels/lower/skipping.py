"""A stage inside another's loop is skipped where all that reads it lies under a condition that cannot hold there.

for b:                                                 for b:
  for j: P[j] = ...                               ->     if b < 3: for j: P[j] = ...
  for j: Y[b, j] = where(b < 3, P[j], 0)                 for j: Y[b, j] = where(b < 3, P[j], 0)
"""

from collections.abc import Iterator
from functools import cache

from tilewright.kernels.expr.nodes import Expr, Holds
from tilewright.kernels.expr.normal import all_of, conjuncts, holds
from tilewright.kernels.expr.walk import paths_to_nodes, reads
from tilewright.kernels.index.affine import Affine
from tilewright.kernels.index.spans import sweep
from tilewright.kernels.schedule.regions import Nests
from tilewright.kernels.schedule.state import Block


class StageDemand:
    def __init__(self, nests: Nests) -> None:
        self._nests, self._limits = nests, cache(self._find_limits)

    def condition(self, block: Block) -> Expr:
        """On the counters around the stage. Where it is false, nothing reads what the stage would compute."""
        return all_of(*map(holds, self._limits(block)))

    def _find_limits(self, block: Block) -> list[Affine]:
        stage = self._nests.graph.by_block[block]
        if stage.placement != "before" or "slide" in stage.hints:  # then later iterations read it too
            return []
        common: list[Affine] | None = None
        for limits in self._of_each_read(block):
            common = [limit for limit in (limits if common is None else common) if limit in limits]
            if not common:
                break
        return list(dict.fromkeys(common or ()))

    def _of_each_read(self, block: Block) -> Iterator[list[Affine]]:
        """For each way to a read, what is at least zero if any iteration inside the stage's loop takes that way."""
        stage, tensor = self._nests[block].stage, self._nests[block].result
        for reader in self._nests.graph.readers(tensor):
            nest = self._nests[reader.block]
            running = nest.inside(stage.at)
            for part in filter(None, (nest.body, nest.epilogue)):
                paths = paths_to_nodes(part)
                for path in (path for read in reads(part) if read.tensor is tensor for path in paths[read]):
                    tests = [test.value for step in path for test in conjuncts(*step) if isinstance(test, Holds)]
                    spans = [sweep(test, running) for test in (*tests, *self._limits(reader.block))]
                    yield [most for span in spans if span and (most := span.start + span.extent - 1).lo < 0]
