"""How stages read one another, as written: the queries of `tilewright.analysis`. Our rules go mainly by strides."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

from tilewright.kernels.errors import InputError
from tilewright.kernels.expr.nodes import Read, Scan, Scatter, Select, Tensor, Unary, Var
from tilewright.kernels.expr.normal import as_affine
from tilewright.kernels.expr.walk import free_variables, postorder, reads, tensors_in_order


class Inlining(Protocol):
    """What the analyzer asks of a schedule, which sits above it."""

    def is_inlined(self, tensor: Tensor) -> bool: ...


@dataclass(frozen=True, slots=True)
class ReadPattern:
    """One read. An index is plain if it is a spatial axis of the reader, give or take a constant."""

    plain: tuple[int | None, ...]  # for each index, the position of the axis in which it is plain
    simple: bool  # each index is plain or constant
    ordered: bool  # the axes that it uses appear once each, in the reader's order
    complete: bool  # it uses every spatial axis
    variables: frozenset[Var]


class AccessAnalyzer:
    """Answers questions about the graph beneath `outputs`. An op is a tensor: a placeholder, or a computed stage.

    The examples are for a stage over `i, j` that reduces over `k`.

    - An index is *plain* if it is a spatial axis, give or take a constant: `j - 3`, but not `k`, `2 * i` or `i + j`.
    - A read is *simple* if each index is plain or constant: `A[j, 0]`.
    - It is *ordered* if its axes appear once each, in the reader's order: `A[i, j]` and `A[j]`, but not `A[j, i]`.
    - It is *complete* if it uses every spatial axis: `A[j, i]`, but not `A[j]`.
    """

    def __init__(self, outputs: Iterable[Tensor]) -> None:
        self.ops = tuple(tensors_in_order(outputs))
        self._accesses: dict[Tensor, dict[Tensor, list[ReadPattern]]] = {op: {} for op in self.ops}
        self._readers: dict[Tensor, list[Tensor]] = {op: [] for op in self.ops}
        for op in self.ops:
            for read in reads(op.body) if op.body is not None else ():
                self._accesses[op].setdefault(read.tensor, []).append(_access(op, read))
            for producer in self._accesses[op]:
                self._readers[producer].append(op)

    def accesses(self, op: Tensor) -> dict[Tensor, list[ReadPattern]]:
        """The reads that `op` makes of each producer, in order, each with `simple`, `ordered` and `complete`."""
        return self._accesses[self._known(op)]

    def readers(self, op: Tensor) -> list[Tensor]:
        """The ops that read `op` as the graph was written, producers first."""
        return self._readers[self._known(op)]

    def is_simple_access(self, op: Tensor) -> bool:
        """Whether `op` is a placeholder, or all its reads are simple."""
        return all(access.simple for access in self._all_accesses(op))

    def is_strictly_inlineable(self, op: Tensor) -> bool:
        """Whether recomputing `op` wherever it is read costs next to nothing.

        It is computed, does not reduce, and reads nothing or has only simple, ordered reads, no `where` and no `exp`.
        """
        if self._known(op).reduce_axes or op.body is None or op.form:
            return False
        if not self.accesses(op):
            return True
        dear = (
            isinstance(node, Select) or (isinstance(node, Unary) and node.op == "exp") for node in postorder(op.body)
        )
        return all(access.simple and access.ordered for access in self._all_accesses(op)) and not any(dear)

    def needs_multi_level_tiling(self, op: Tensor) -> bool:
        """Whether `op` reuses two producers, or reuses one and reduces, so that tiles pay.

        A producer is reused if some spatial axis longer than 1 occurs in none of the indices that it is read with.
        """
        axes = {axis for axis in op.axes if axis.hi > 0}
        unused = (axes.difference(*(access.variables for access in each)) for each in self.accesses(op).values())
        return sum(map(bool, unused)) >= (1 if op.reduce_axes else 2)

    def is_output(self, op: Tensor) -> bool:
        """Whether `op` is computed and nothing reads it. A workload may declare further outputs."""
        return not self.readers(op) and op.body is not None

    def get_direct_producers(self, op: Tensor) -> set[Tensor]:
        """The ops that `op` reads."""
        return set(self.accesses(op))

    def get_producers(self, state: Inlining, op: Tensor) -> set[Tensor]:
        """What `op` reads once the inlined stages of `state` are replaced by their own producers."""
        return _past_inlined(state, op, self.accesses)

    def get_consumers(self, state: Inlining, op: Tensor) -> set[Tensor]:
        """What reads `op` once the inlined stages of `state` are replaced by their own consumers."""
        return _past_inlined(state, op, self.readers)

    def get_num_common_outer_iterator(self, op: Tensor, target: Tensor) -> int:
        """How many leading loops every stage on the way from `op` to `target` could share; 0 if there is no way.

        Those dimensions have equal extents, and are read plainly on every edge of every path.
        """
        least = {self._known(op): op.ndim}
        for reader in self.ops[self.ops.index(op) + 1 : self.ops.index(self._known(target)) + 1]:
            counts = [
                min(least[producer], _common_axes(producer, reader, accesses))
                for producer, accesses in self._accesses[reader].items()
                if producer in least
            ]
            if counts:
                least[reader] = min(counts)
        return least.get(target, 0)

    def element_wise_match(self, op: Tensor, target: Tensor) -> bool:
        """Whether `op` is `target`, or an unbranched chain of element-by-element stages leads there.

        Each link is computed and has one reader, of its shape, whose reads of it are simple, ordered and complete.
        """
        while op is not self._known(target):
            if len(self.readers(op)) != 1 or op.body is None:
                return False
            (reader,) = self.readers(op)
            matching = (access.simple and access.ordered and access.complete for access in self._accesses[reader][op])
            if reader.extents != op.extents or isinstance(reader.form, Scan | Scatter) or not all(matching):
                return False
            op = reader
        return True

    def _all_accesses(self, op: Tensor) -> Iterator[ReadPattern]:
        return (access for accesses in self.accesses(op).values() for access in accesses)

    def _known(self, op: Tensor) -> Tensor:
        if op not in self._readers:
            raise InputError(f"{op!r} is not an op of this graph: take it from `ops`")
        return op


def _access(reader: Tensor, read: Read) -> ReadPattern:
    plain: list[int | None] = []
    simple, variables = True, frozenset[Var]()
    for index in read.indices:
        value = as_affine(index)
        axis = None if value is None else (value - value.offset).as_var()
        plain.append(reader.axes.index(axis) if axis in reader.axes else None)
        simple &= plain[-1] is not None or (value is not None and not value.terms)
        variables |= free_variables(index) if value is None else value.variables
    used = [position for position in plain if position is not None]
    return ReadPattern(tuple(plain), simple, used == sorted(set(used)), len(set(used)) == reader.ndim, variables)


def _common_axes(producer: Tensor, reader: Tensor, accesses: list[ReadPattern]) -> int:
    for place, (theirs, ours) in enumerate(zip(producer.extents, reader.extents, strict=False)):
        if theirs != ours or any(access.plain[place] != place for access in accesses):
            return place
    return min(producer.ndim, reader.ndim)


def _past_inlined(state: Inlining, op: Tensor, neighbours: Callable[[Tensor], Collection[Tensor]]) -> set[Tensor]:
    seen, pending = set[Tensor](), [op]
    while pending:
        fresh = set(neighbours(pending.pop())) - seen
        seen |= fresh
        pending += filter(state.is_inlined, fresh)
    return {tensor for tensor in seen if not state.is_inlined(tensor)}
