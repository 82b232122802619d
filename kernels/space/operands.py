"""The operands of a reduction, as the stage wrote them, and copying one into the order in which a tile reads it."""

from typing import NamedTuple

from tilewright.kernels.expr.bounds import is_always_inside
from tilewright.kernels.expr.nodes import Index, Tensor, Var
from tilewright.kernels.expr.walk import paths_to_nodes, reads
from tilewright.kernels.schedule.graph import instantiate
from tilewright.kernels.schedule.trace import Handle
from tilewright.kernels.space.costs import moves, operations
from tilewright.kernels.space.site import Site
from tilewright.kernels.space.strides import StridedAccess


class Operand(NamedTuple):
    """One read. If `tensor` is inlined, `accesses` are the reads that it comes down to."""

    tensor: Tensor
    number: int  # among the stage's reads of the tensor
    accesses: list[StridedAccess]
    variables: frozenset[Var]
    packable: bool
    constant: bool

    def moves(self, var: Var, lanes: int, along: list[Var]) -> float:
        """The cost of loading it as a vector over `var`, if the axes `along` may be unrolled round that."""
        return sum(
            moves(access.stride(var), lanes, any(access.stride(other) == 1 for other in along))
            for access in self.accesses
        )

    def is_contiguous(self, var: Var) -> bool:
        return all(access.stride(var) in (0, 1) for access in self.accesses)


def operands_of(site: Site) -> list[Operand]:
    stage, graph = site.stage, site.derivation.graph
    assert stage.body is not None
    paths = paths_to_nodes(stage.body)
    partial = site.blocked_variables
    operands: list[Operand] = []
    for read in reads(stage.body):
        source = graph.by_tensor[read.tensor]
        value = instantiate(read.tensor, graph.body(source), read.indices) if source.placement == "inline" else read
        accesses = site.accesses(value)
        variables = frozenset(var for access in accesses for var in access.strides)
        packable = () in paths[read] and all(isinstance(i, Index) for i in read.indices)
        packable = (packable or is_always_inside(read)) and operations(value) <= 4
        # A copy is laid out for the whole tensor, which it cannot be made from a block at a time.
        packable &= variables.isdisjoint(partial) and not any(graph.producer(a.tensor).at for a in accesses)
        packable &= not any(graph.block(graph.producer(access.tensor)) for access in accesses)
        packable &= variables.isdisjoint(stage.tensor.axes[dimension] for dimension in graph.block(stage))
        packable &= not graph.is_in_step_tiles(stage)
        number = sum(operand.tensor is read.tensor for operand in operands)
        constant = site.derivation.is_constant(read.tensor) or graph.outlasts_steps(source, stage)
        operands.append(Operand(read.tensor, number, accesses, variables, packable, constant))
    return operands


def pack(site: Site, operands: list[Operand]) -> list[Handle]:
    """The copying stages, at the root."""
    # Backwards, because packing a read renumbers the later reads of its tensor.
    order = sorted(range(len(operands)), key=lambda place: -operands[place].number)
    copies = {
        n: site.sch.cache_read(site.block, operands[n].tensor, pack=True, access=operands[n].number) for n in order
    }
    return [copies[place] for place in range(len(operands))]
