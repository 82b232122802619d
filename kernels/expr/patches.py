"""A patch is `where(tests of indices, value, base[own indices])`: `base` with a box of it replaced.

It means just that. Its form asks for loops over the box alone, in the memory of `base` where that is free.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tilewright.kernels.expr.nodes import Expr, Form, Holds, Index, Patch, Read, Select, Tensor, Var
from tilewright.kernels.expr.normal import all_of, conjuncts, fold, index_key
from tilewright.kernels.expr.walk import Path, paths_to_nodes, reads
from tilewright.kernels.index.affine import ONE, ZERO, Affine, affine
from tilewright.kernels.index.prove import contradict
from tilewright.kernels.index.spans import Span


class PatchParts(NamedTuple):
    """In normal form. The box is where all `tests` are at least 0."""

    axes: Sequence[Var]
    tests: list[Affine]
    value: Expr
    base: Tensor

    @property
    def box(self) -> tuple[Span, ...]:
        """Along each axis, the least span of a fixed length that the tests allow."""
        spans = []
        for axis in self.axes:
            limits = [(test.stride(axis), test.partition([axis])[1]) for test in self.tests]
            limits = [(stride, rest) for stride, rest in limits if rest.variables.isdisjoint(self.axes)]
            starts = [ZERO, *(-rest for stride, rest in limits if stride == 1)]
            stops = [axis.extent or ONE, *(rest + 1 for stride, rest in limits if stride == -1)]
            fixed = [Span(a, b - a) for a in starts for b in stops if ((b - a).constant or 0) > 0]
            spans.append(min(fixed, key=lambda span: span.extent.offset, default=Span(ZERO, stops[0])))
        return tuple(spans)

    def can_overwrite(self, tensors: Collection[Tensor]) -> bool:
        """Whether the value reads of these only the element that it replaces, and what lies outside the box."""
        paths = paths_to_nodes(self.value)
        return all(
            self.is_at(read) or all(self.misses(read, self.tests + facts_of(path)) for path in paths[read])
            for read in reads(self.value)
            if read.tensor in tensors
        )

    def is_at(self, read: Read, shifts: Mapping[Var, int] | None = None) -> bool:
        """Whether, inside the box, it reads the element that is replaced, or the one that many further on."""
        points = {axis: span.start for axis, span in zip(self.axes, self.box, strict=True) if span.extent == ONE}
        own = (affine(axis) + (shifts or {}).get(axis, 0) for axis in self.axes)
        pairs = zip(read.indices, own, strict=True)
        return all(isinstance(index, Index) and (index.value - at).substitute(points) == ZERO for index, at in pairs)

    def misses(self, read: Read, facts: Sequence[Affine]) -> bool:
        """Whether the `facts` show that the read lies outside the box."""
        at = {axis: index.value for axis, index in zip(self.axes, read.indices, strict=True) if type(index) is Index}
        tests = [test.substitute(at) for test in self.tests if at.keys() >= test.variables & set(self.axes)]
        return contradict([*facts, *tests])


def patch_parts(form: Form | None, axes: Sequence[Var], body: Expr | None) -> PatchParts | None:
    """None if it is no patch, or if simplification has left a normal `body` that is to be computed as it stands."""
    match form, body:
        case Patch(), Select(condition, value, Read(base) as rest) if axes:
            if is_own(rest, axes) and base.extents == tuple(axis.extent for axis in axes):
                parts = conjuncts(condition)
                others = all_of(*(part for part in parts if not isinstance(part, Holds)))
                tests = [part.value for part in parts if isinstance(part, Holds)]
                return PatchParts(axes, tests, fold(Select(others, value, rest, value.dtype)), base)
    return None


def is_own(read: Read, axes: Sequence[Var]) -> bool:
    """Whether it reads the element that the axes point at."""
    if len(read.indices) != len(axes):
        return False
    pairs = zip(index_key(read.indices), axes, strict=True)
    return all(index == affine(axis) or (index == ZERO and axis.hi == 0) for index, axis in pairs)


def facts_of(path: Path) -> list[Affine]:
    """The indices that are at least 0 under these conditions."""
    parts = (part for condition, truth in path for part in conjuncts(condition, truth))
    return [part.value for part in parts if isinstance(part, Holds)]
