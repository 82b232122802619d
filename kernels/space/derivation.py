"""The state that rules share while they make one schedule."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from math import prod
from typing import NamedTuple

from tilewright.kernels.analysis.access import AccessAnalyzer
from tilewright.kernels.expr.dtypes import DTYPES
from tilewright.kernels.expr.nodes import Expr, Tensor
from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.index.affine import ONE, Affine, Var
from tilewright.kernels.schedule.graph import Graph
from tilewright.kernels.schedule.schedule import Schedule
from tilewright.kernels.schedule.state import Block, Stage
from tilewright.kernels.space.site import Site
from tilewright.kernels.target import Target

_ASSUMED_SIZE = 256  # of a symbolic extent that has no example


class Use(NamedTuple):
    """One read of a tensor by the nest of `host`, perhaps by way of inlined stages."""

    host: Stage
    indices: tuple[Expr, ...]


class Derivation:
    def __init__(self, sch: Schedule, target: Target, threads: int, rewrites: bool = False) -> None:
        self.sch, self.target, self.threads, self.rewrites = sch, target, threads, rewrites
        self.analyzer = _analyzer(sch.mod)  # of the workload as written
        self.uses: dict[Tensor, list[Use]] = {}
        self.fused_rows: set[Block] = set()
        self._graph = Graph(sch.stages)
        self._constant: dict[Tensor, bool] = {}
        self._sites: dict[Block, Site] = {}
        for position, stage in enumerate(sch.stages):
            self.name(stage.block, f"s{position}")

    @property
    def graph(self) -> Graph:
        if self._graph.stages is not self.sch.stages:
            self._graph = Graph(self.sch.stages)
        return self._graph

    def name(self, block: Block, label: str | None) -> Site:
        """Starts the stage's site afresh. Its decisions will be called `LABEL.NAME`."""
        self._sites[block] = Site(self, block, label)
        return self._sites[block]

    def site(self, stage: Stage) -> Site:
        return self._sites.get(stage.block) or self.name(stage.block, None)

    def open_sites(self) -> Iterator[Site]:
        """The stages that have loops still to arrange, consumers first."""
        for block in [stage.block for stage in reversed(self.sch.stages) if stage.has_nest]:
            stage = self.graph.by_block.get(block)
            if stage is not None and stage.has_nest and not self.site(stage).finished:
                yield self.site(stage)

    def example(self, extent: Affine) -> int:
        if not extent.terms:
            return extent.offset
        sizes = self.sch.mod.sizes
        return max(1, int(extent.evaluate({var: sizes.get(var.name, _ASSUMED_SIZE) for var in extent.variables})))

    def points(self, axes: Iterable[Var]) -> int:
        """How many values the axes take together, at the example sizes."""
        return prod(self.example(axis.extent or ONE) for axis in axes)

    def elements(self, tensor: Tensor) -> int:
        return prod(map(self.example, tensor.extents))

    def bytes(self, tensor: Tensor) -> int:
        return self.elements(tensor) * DTYPES[tensor.dtype].bytes

    def is_constant(self, tensor: Tensor) -> bool:
        """Whether the tensor follows from the constant inputs alone, and so is computed before any call."""
        if tensor not in self._constant:  # no primitive changes the answer, but some add tensors
            given = {self.sch.mod.inputs[position] for position in self.sch.mod.constants}
            for stage in self.sch.stages:
                derived = stage.body is not None and not stage.is_output and all(map(self._constant.get, stage.sources))
                self._constant[stage.tensor] = bool(given) and (derived or stage.tensor in given)
        return self._constant[tensor]


@lru_cache(maxsize=64)
def _analyzer(workload: Workload) -> AccessAnalyzer:
    return AccessAnalyzer(workload.tensors)
