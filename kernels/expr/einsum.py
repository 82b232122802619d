"""Einstein summation in NumPy's notation, as a tree of pairwise contractions."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import combinations
from math import prod
from string import ascii_uppercase
from typing import Any, TypeAlias

from tilewright.kernels.errors import DefinitionError
from tilewright.kernels.expr.arrays import astype
from tilewright.kernels.expr.bounds import checked_tensor
from tilewright.kernels.expr.define import placeholder
from tilewright.kernels.expr.dtypes import computed_in, promoted
from tilewright.kernels.expr.nodes import Tensor, Var
from tilewright.kernels.expr.terms import Term
from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.index.affine import ONE, Affine

Labels: TypeAlias = tuple[str, ...]
Group: TypeAlias = tuple[int, ...]  # positions of operands

MAX_OPERANDS = len(ascii_uppercase)
_MOST_OPERANDS_PERMUTED = 8  # with more, only neighbours are contracted, as in a matrix chain
_TYPICAL_SIZE = 128  # stands for a symbolic size, so that the order, and with it the key, ignores example sizes


def einsum(
    subscripts: str,
    *shapes: Sequence[Any],
    dtype: Any = "float32",
    name: str | None = None,
    sizes: Mapping[Any, int] | None = None,
) -> Workload:
    """The workload that `numpy.einsum(subscripts, ...)` computes on inputs A, B, ... of these shapes.

    It takes implicit results, repeated labels, `...` and broadcasting. Operands are contracted in pairs, in the order
    that takes the fewest multiplications, with a symbolic size counted as 128. Of over eight, only neighbours pair.
    """
    _check_count(shapes)
    if any(isinstance(shape, Tensor) or hasattr(shape, "dtype") for shape in shapes):
        raise DefinitionError("tw.einsum takes shapes, such as (8, 64); for tensors, use tilewright.ops.einsum")
    inputs = [placeholder(shape, dtype, letter) for shape, letter in zip(shapes, ascii_uppercase, strict=False)]
    output = contract(subscripts, *inputs)
    described = ["x".join(map(str, tensor.extents)) or "scalar" for tensor in inputs]
    described += [output.dtype] if output.dtype != "float32" else []
    return Workload(
        inputs, [output], name or f"einsum({''.join(subscripts.split())};{','.join(described)})", sizes=sizes
    )


def contract(subscripts: str, *tensors: Tensor, name: str = "einsum") -> Tensor:
    """`numpy.einsum` on tensors. Operands are contracted in pairs, in the order that takes the fewest operations."""
    _check_count(tensors)
    labelled, result = _parse(subscripts, tensors)
    dtype = promoted(*(tensor.dtype for tensor in tensors))  # for every step, or an early one could wrap
    output = _Contraction(tensors, labelled, result, computed_in(dtype), name).tensor(tuple(range(len(tensors))))[0]
    return output if output.dtype == dtype else astype(output, dtype, name)


class _Contraction:
    def __init__(
        self, tensors: Sequence[Tensor], labelled: Sequence[Labels], result: Labels, dtype: str, name: str
    ) -> None:
        self.tensors, self.result, self.dtype, self.name = tensors, result, dtype, name
        self.extents = _extents(tensors, labelled)
        # A dimension of extent 1 that broadcasts has no label, and is read at 0.
        self.labelled = [
            tuple(label if n == self.extents[label] else "" for label, n in zip(labels, tensor.extents, strict=True))
            for tensor, labels in zip(tensors, labelled, strict=True)
        ]
        self.sizes = {
            label: max(1, int(extent.evaluate(dict.fromkeys(extent.variables, _TYPICAL_SIZE))))
            for label, extent in self.extents.items()
        }
        self.cheapest = cache(self._cheapest)
        self.kept = cache(self._kept)

    def tensor(self, group: Group) -> tuple[Tensor, Labels]:
        """The product of a group of operands, summed over the labels that nothing else needs."""
        whole = len(group) == len(self.tensors)
        if len(group) > 1:
            parts = [self.tensor(part) for part in self.cheapest(group)[1]]
        else:
            parts = [(self.tensors[group[0]], self.labelled[group[0]])]
            if not whole and set(parts[0][1]) <= {"", *self.kept(group)}:
                return parts[0]
        kept = self.result if whole else self.kept(group)
        axes = {label: Var(label, self.extents[label]) for label in kept}
        summed = dict.fromkeys(label for _, labels in parts for label in labels if label and label not in axes)
        reduced = {label: Var(label, self.extents[label], "reduce") for label in summed}
        index = {"": 0} | {label: Term(axis, weak=True) for label, axis in (axes | reduced).items()}
        elements = (tensor[tuple(index[label] for label in labels)] for tensor, labels in parts)
        first, *second = (element.astype(self.dtype) for element in elements)
        body = first * second[0] if second else first
        name = self.name if whole else f"{self.name}_{'_'.join(map(str, group))}"
        reduce_axes = tuple(reduced.values())
        return checked_tensor(name, tuple(axes.values()), body.node, "sum" if reduced else None, reduce_axes), kept

    def _kept(self, group: Group) -> Labels:
        outside = set(self.result).union(*(labels for at, labels in enumerate(self.labelled) if at not in group))
        inside = dict.fromkeys(label for at in group for label in self.labelled[at] if label and label in outside)
        return tuple(inside)

    def _cheapest(self, group: Group) -> tuple[int, tuple[Group, ...]]:
        """The fewest multiplications that contract the group, and the two parts to split it into for that."""
        if len(group) == 1:
            return 0, ()
        options = []
        for left, right in self._splits(group):
            step = prod(self.sizes[label] for label in {*self.kept(left), *self.kept(right)})
            options.append((self.cheapest(left)[0] + self.cheapest(right)[0] + step, (left, right)))
        return min(options)

    def _splits(self, group: Group) -> Iterator[tuple[Group, Group]]:
        if len(self.tensors) > _MOST_OPERANDS_PERMUTED:
            yield from ((group[:cut], group[cut:]) for cut in range(1, len(group)))
            return
        for count in range(1, len(group)):
            for right in combinations(group[1:], count):
                yield tuple(at for at in group if at not in right), right


def _check_count(operands: Sequence[Any]) -> None:
    if not 1 <= len(operands) <= MAX_OPERANDS:
        raise DefinitionError(f"einsum takes 1 to {MAX_OPERANDS} operands, not {len(operands)}")


def _parse(subscripts: str, tensors: Sequence[Tensor]) -> tuple[list[Labels], Labels]:
    """Each operand's labels and the result's. An ellipsis becomes labels of its own, numbered from its end."""
    term = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"
    text = "".join(subscripts.split()) if isinstance(subscripts, str) else "?"
    if not re.fullmatch(rf"{term}(?:,{term})*(?:->{term})?", text):
        raise DefinitionError(f"cannot read the subscripts {subscripts!r}: write letters, as in 'ij,jk->ik'")
    given, arrow, wanted = text.partition("->")
    if len(terms := given.split(",")) != len(tensors):
        raise DefinitionError(f"the subscripts {text!r} describe {len(terms)} operands, but there are {len(tensors)}")
    spare = [tensor.ndim - len(each.replace("...", "")) for each, tensor in zip(terms, tensors, strict=True)]
    for each, tensor, count in zip(terms, tensors, spare, strict=True):
        if count < 0 or (count > 0 and "..." not in each):
            raise DefinitionError(f"the subscripts {each!r} do not fit {tensor!r}: give each dimension one letter")
    letters = Counter(filter(str.isalpha, given))
    if not arrow:
        wanted = "..." + "".join(sorted(letter for letter, count in letters.items() if count == 1))
    if max(spare) and "..." not in wanted:
        raise DefinitionError(f"the operands of {text!r} have dimensions under '...': put '...' in the result too")
    for letter in filter(str.isalpha, wanted):
        if letter not in letters or wanted.count(letter) > 1:
            raise DefinitionError(f"{letter!r} must stand in an operand of {text!r}, and only once in the result")
    return [_labels(each, count) for each, count in zip(terms, spare, strict=True)], _labels(wanted, max(spare))


def _labels(term: str, spare: int) -> Labels:
    before, _, after = term.partition("...")
    return (*before, *(f"e{place}" for place in reversed(range(spare))), *after)


def _extents(tensors: Sequence[Tensor], labelled: Sequence[Labels]) -> dict[str, Affine]:
    extents: dict[str, Affine] = {}
    for tensor, labels in zip(tensors, labelled, strict=True):
        for label, extent in zip(labels, tensor.extents, strict=True):
            known = extents.get(label, extent)
            uneven_diagonal = tensor.extents[labels.index(label)] != extent
            if uneven_diagonal or len({known, extent} - {ONE}) > 1:
                what = f"the label {label!r}" if len(label) == 1 else "a dimension under '...'"
                raise DefinitionError(f"{what} has the extent {extent} in {tensor!r}, but {known} before: match them")
            extents[label] = known if extent == ONE else extent
    return extents
