"""Simplifies a tile's code, given that its position lies in a range."""

from collections.abc import Set
from dataclasses import dataclass
from math import gcd

from tilewright.kernels.expr.nodes import Expr, Holds, Index, Load, Var
from tilewright.kernels.expr.normal import FALSE, TRUE, fold, holds
from tilewright.kernels.expr.walk import rewrite
from tilewright.kernels.index.affine import OPERATIONS, Affine, Atom, affine, recombine
from tilewright.kernels.lower.ir import Body, If, Prefetch, Statement, Store, when, with_bodies


def position_in(value: Affine, inner: Set[Var]) -> tuple[Affine, int, Affine]:
    """`(position, scale, rest)`, with `value = position * scale + rest` and only `rest` changing inside the tile.

    Positions are in lowest terms with a fixed sign, so that both edges of one axis share theirs.
    """
    moving, fixed = value.partition(inner)
    weights = [weight for _, weight in sorted(fixed.terms.items(), key=lambda term: repr(term[0]))]
    scale = gcd(*weights) * (1 if weights and weights[0] > 0 else -1)
    return Affine({atom: weight // scale for atom, weight in fixed.terms.items()}), scale, moving + fixed.offset


@dataclass(frozen=True, slots=True)
class Narrowing:
    """The knowledge that `lo <= position <= hi`, in a tile whose loops count `inner`."""

    position: Affine
    lo: float
    hi: float
    inner: Set[Var]

    def body(self, body: Body) -> Body:
        return tuple(new for statement in body for new in self._statement(statement))

    def _statement(self, statement: Statement) -> Body:
        match statement:
            case Store(buffer, index, value, stream):
                return (Store(buffer, self._index(index), rewrite(value, self._node), stream),)
            case Prefetch(buffer, index, write, soon):
                return (Prefetch(buffer, self._index(index), write, soon),)
            case If():
                condition = rewrite(statement.condition, self._node)
                body = () if condition is FALSE else self.body(statement.body)
                return when(condition, body, self.body(statement.otherwise))
        return with_bodies(statement, self.body)

    def _node(self, node: Expr) -> Expr:
        match node:
            case Holds():
                return self._holds(self._index(node.value))
            case Index():
                return Index(self._index(node.value))
            case Load():
                return Load(node.buffer, self._index(node.index), node.gathered)
        return fold(node)

    def _holds(self, value: Affine) -> Expr:
        position, scale, rest = position_in(value, self.inner)
        if position != self.position:
            return holds(value)
        if self.lo == self.hi:
            return holds(rest + scale * int(self.lo))
        least, most = sorted((scale * self.lo, scale * self.hi))
        return TRUE if least + rest.lo >= 0 else FALSE if most + rest.hi < 0 else holds(value)

    def _index(self, value: Affine) -> Affine:
        """Drops the clamps that are decided, and the position itself if it is one counter with one value."""
        if self.lo == self.hi and (var := self.position.as_var()):
            return value.substitute({var: affine(int(self.lo))})
        narrowed = value
        for atom, weight in value.terms.items():
            if isinstance(atom, Atom) and (simpler := self._atom(atom)) is not None:
                narrowed += (simpler - affine(atom)) * weight
        return narrowed if narrowed is value else recombine(narrowed)

    def _atom(self, atom: Atom) -> Affine | None:
        left, right = self._index(atom.left), self._index(atom.right)
        if atom.op in ("min", "max"):
            for small, large in ((left, right), (right, left)):
                if self._holds(large - small) is TRUE:
                    return small if atom.op == "min" else large
        return None if left is atom.left and right is atom.right else OPERATIONS[atom.op](left, right)
