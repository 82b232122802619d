"""The expression IR. Nodes are immutable, compare by identity and may be shared, so an expression is a DAG.

A tensor's `body`, as the user wrote it, holds only `Const`, `Var`, `Unary`, `Binary`, `Cast`, `Select` and `Read`.
Normalising turns its index arithmetic into `Index` nodes, and lowering turns each `Read` into a `Load`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from tilewright.kernels.index.affine import ZERO, Affine
from tilewright.kernels.index.affine import Var as Var

if TYPE_CHECKING:
    from tilewright.kernels.expr.terms import Term

Reducer: TypeAlias = Literal["sum", "prod", "max", "min"]

MATH_FUNCTIONS = ("exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos")
ROUNDINGS = ("floor", "ceil", "round")
BITWISE = ("&", "|", "^")
SHIFTS = ("<<", ">>")
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
COMBINER: dict[Reducer, str] = {"sum": "+", "prod": "*", "max": "max", "min": "min"}


@dataclass(frozen=True, slots=True, eq=False)
class Const:
    value: int | float
    dtype: str


@dataclass(frozen=True, slots=True, eq=False)
class Unary:
    """`op` is `-`, `~`, `abs`, `sqrt`, or one of `ROUNDINGS` or `MATH_FUNCTIONS`."""

    op: str
    operand: Expr
    dtype: str


@dataclass(frozen=True, slots=True, eq=False)
class Binary:
    """`op` is `+ - * / // % ** & | ^ << >>`, `min`, `max`, `atan2` or a comparison. Both operands have one type.

    Normalising adds `checked`: the gathered index `left`, which fails the call unless it lies in `range(right)`.
    """

    op: str
    left: Expr
    right: Expr
    dtype: str


@dataclass(frozen=True, slots=True, eq=False)
class Cast:
    operand: Expr
    dtype: str


@dataclass(frozen=True, slots=True, eq=False)
class Select:
    """Only the chosen arm reads memory."""

    condition: Expr
    then: Expr
    otherwise: Expr
    dtype: str


@dataclass(frozen=True, slots=True, eq=False)
class Read:
    tensor: Tensor
    indices: tuple[Expr, ...]

    @property
    def dtype(self) -> str:
        return self.tensor.dtype


@dataclass(frozen=True, slots=True, eq=False)
class Reduce:
    """Lives only while a tensor is being defined: each reduction then becomes a tensor of its own."""

    reducer: Reducer
    operand: Expr
    axes: tuple[Var, ...]
    dtype: str


@dataclass(frozen=True, slots=True, eq=False)
class Index:
    """Index arithmetic in normal form."""

    value: Affine
    dtype = "int64"


@dataclass(frozen=True, slots=True, eq=False)
class Holds:
    """The normal form of a comparison of indices: `value >= 0`."""

    value: Affine
    dtype = "bool"


@dataclass(frozen=True, slots=True, eq=False)
class Buffer:
    """Flat memory for `size` elements. Scope `register` is a tile that is only ever indexed by constants."""

    name: str
    dtype: str
    size: Affine
    scope: str = "global"


@dataclass(frozen=True, slots=True, eq=False)
class Load:
    """Reads `buffer[index + gathered]`, where `gathered` is the part that depends on data."""

    buffer: Buffer
    index: Affine
    gathered: Expr | None = None

    @property
    def dtype(self) -> str:
        return self.buffer.dtype


Expr: TypeAlias = Const | Var | Unary | Binary | Cast | Select | Read | Reduce | Index | Holds | Load


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """A row-major array: an input if it has no `body`, else `body` over `axes`, reduced over `reduce_axes`."""

    name: str
    extents: tuple[Affine, ...]
    dtype: str
    axes: tuple[Var, ...] = ()
    body: Expr | None = None
    reducer: Reducer | None = None
    reduce_axes: tuple[Var, ...] = ()

    @property
    def shape(self) -> tuple[Any, ...]:
        """Each extent as an integer, or as an expression where it is symbolic."""
        from tilewright.kernels.expr.terms import extent_term

        return tuple(extent_term(extent) for extent in self.extents)

    @property
    def ndim(self) -> int:
        return len(self.extents)

    @property
    def is_empty(self) -> bool:
        """No stage reads an empty tensor, and nothing computes it."""
        return ZERO in self.extents

    def __getitem__(self, indices: Any) -> Term:
        from tilewright.kernels.expr.terms import read

        return read(self, indices if isinstance(indices, tuple) else (indices,))

    def __iter__(self) -> Any:
        raise TypeError(f"tensor {self.name} cannot be iterated over: index it, or put it in a list")

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.extents))}]"
