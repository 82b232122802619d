"""The dataflow between stages that have loop nests, seen through inlined stages and fused epilogues."""

from collections.abc import Sequence
from graphlib import TopologicalSorter

from tilewright.kernels.expr.dtypes import BOOL, INDEX
from tilewright.kernels.expr.nodes import Binary, Const, Expr, Holds, Index, Read, Tensor
from tilewright.kernels.expr.normal import as_expr, index_key, normalize, share_equal_nodes, substitute
from tilewright.kernels.expr.walk import allow_recursion, depth, replace, rewrite
from tilewright.kernels.index.affine import affine
from tilewright.kernels.schedule.state import Block, Loop, Stage, Stages


class StageGraph:
    """Answers questions about one state. Everything costly is worked out on first use."""

    def __init__(self, stages: Stages) -> None:
        self.stages = stages
        self.by_block = {stage.block: stage for stage in stages}
        self.by_tensor = {stage.tensor: stage for stage in stages}
        self.epilogues = {stage.host: stage for stage in stages if stage.host is not None}
        self._sources: dict[Block, tuple[Tensor, ...]] = {}
        self._bodies: dict[Block, Expr] = {}
        self._consumers: dict[Tensor, list[Stage]] | None = None

    def result(self, stage: Stage) -> Stage:
        """The stage whose tensor a nest finally stores: its epilogue if it has one."""
        return self.epilogues.get(stage.block, stage)

    def producer(self, tensor: Tensor) -> Stage:
        """The stage whose nest stores `tensor`."""
        stage = self.by_tensor[tensor]
        return self.by_block[stage.host] if stage.host else stage

    def own_sources(self, stage: Stage) -> tuple[Tensor, ...]:
        """What the stage's body reads once inlined stages are expanded."""
        if not self._sources:
            for each in self.stages:
                found: dict[Tensor, None] = {}
                for tensor in each.sources:
                    source = self.by_tensor[tensor]
                    found.update(
                        dict.fromkeys(self._sources[source.block] if source.placement == "inline" else [tensor])
                    )
                self._sources[each.block] = tuple(found)
        return self._sources[stage.block]

    def sources(self, stage: Stage) -> tuple[Tensor, ...]:
        """What the stage's nest reads from memory, its epilogue included."""
        epilogue = self.epilogues.get(stage.block)
        extra = [tensor for tensor in self.own_sources(epilogue) if tensor is not stage.tensor] if epilogue else []
        return tuple(dict.fromkeys([*self.own_sources(stage), *extra]))

    def readers(self, tensor: Tensor) -> list[Stage]:
        """The stages whose nests read `tensor` from memory."""
        if self._consumers is None:
            self._consumers = {}
            for stage in self.stages:
                for source in self.sources(stage) if stage.has_nest else ():
                    self._consumers.setdefault(source, []).append(stage)
        return self._consumers.get(tensor, [])

    def consumers(self, stage: Stage) -> list[Stage]:
        return self.readers(self.result(stage).tensor)

    def body(self, stage: Stage) -> Expr:
        """The stage's body with inlined stages expanded."""
        if stage.block not in self._bodies:
            assert stage.body is not None
            inlines = any(self.by_tensor[tensor].placement == "inline" for tensor in stage.sources)
            self._bodies[stage.block] = self._expand(stage.body) if inlines else stage.body
        return self._bodies[stage.block]

    def epilogue(self, stage: Stage) -> Expr | None:
        """The fused epilogue over the stage's own axes. It reads the stage's tensor for the finished value."""
        epilogue = self.epilogues.get(stage.block)
        if epilogue is None:
            return None
        return instantiate(epilogue.tensor, self.body(epilogue), [Index(affine(axis)) for axis in stage.tensor.axes])

    def enclosing(self, stage: Stage) -> tuple[Loop, ...]:
        """The loops of other stages around this one, outermost first."""
        loops: tuple[Loop, ...] = ()
        while stage.at is not None:
            host = self.by_block[stage.at.block]
            loops, stage = host.loops[: host.loops.index(stage.at) + 1] + loops, host
        return loops

    def outermost(self, stage: Stage) -> Stage:
        """The root stage in whose nest this one runs."""
        while stage.at is not None:
            stage = self.by_block[stage.at.block]
        return stage

    def placed_at(self, loop: Loop, placement: str) -> list[Stage]:
        """The stages at the start (`before`) or end (`after`) of a loop's body, in the order in which they run."""
        ordered = (self.producer(stage.tensor) for stage in self.stages if stage.block not in self.epilogues)
        return [stage for stage in ordered if stage.at is loop and stage.placement == placement]

    def root_order(self) -> list[Stage]:
        """The root stages in an order that they can run in. Raises `graphlib.CycleError` if there is none."""
        needs: dict[Block, dict[Block, None]] = {}
        for stage in self.stages:
            if stage.has_nest:
                root = self.outermost(stage).block
                producers = (self.outermost(self.producer(tensor)) for tensor in self.sources(stage))
                needs.setdefault(root, {}).update(
                    {p.block: None for p in producers if p.has_nest and p.block is not root}
                )
        order = list(TopologicalSorter(needs).static_order())
        rank = {stage.block: position for position, stage in enumerate(self.stages)}
        as_written = sorted(order, key=lambda block: rank[self.result(self.by_block[block]).block])
        place = {block: position for position, block in enumerate(as_written)}
        if all(place[needed] < place[block] for block in needs for needed in needs[block]):
            order = as_written  # depth first, which keeps a tensor's life short
        return [self.by_block[block] for block in order]

    def _expand(self, body: Expr) -> Expr:
        """From the top down, so that each inlined body is copied once for each distinct read of it."""
        known: dict[tuple[object, ...], Expr] = {}

        def inline(node: Expr) -> Expr:
            if not isinstance(node, Read) or (source := self.by_tensor[node.tensor]).placement != "inline":
                return node
            key = (node.tensor, index_key(node.indices))
            if key not in known:
                assert source.body is not None
                known[key] = rewrite(instantiate(node.tensor, source.body, node.indices), inline)
            return known[key]

        allow_recursion(len(self.stages))
        expanded = share_equal_nodes(rewrite(body, inline))
        allow_recursion(depth(expanded))
        return expanded


def instantiate(tensor: Tensor, body: Expr, indices: Sequence[Expr]) -> Expr:
    """`body`, which is over the axes of `tensor`, at `indices`."""
    pairs = list(zip(tensor.axes, indices, strict=True))
    affine_values = {axis: index.value for axis, index in pairs if isinstance(index, Index)}
    if len(affine_values) == len(pairs):
        return substitute(body, affine_values)
    return normalize(replace(rewrite(body, _denormalize), dict(pairs)))


def _denormalize(node: Expr) -> Expr:
    if isinstance(node, Holds):
        return Binary(">=", as_expr(node.value), Const(0, INDEX), BOOL)
    return as_expr(node.value) if isinstance(node, Index) else node
