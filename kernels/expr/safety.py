"""The checks that every computed tensor passes, whether it is defined or loaded."""

from tilewright.kernels.errors import DefinitionError
from tilewright.kernels.expr.bounds import check_reads
from tilewright.kernels.expr.nodes import Expr, Reducer, Tensor, Var
from tilewright.kernels.expr.walk import allow_recursion, depth, free_variables

MAX_DEPTH = 2000


def checked_tensor(
    name: str, axes: tuple[Var, ...], body: Expr, reducer: Reducer | None = None, reduce_axes: tuple[Var, ...] = ()
) -> Tensor:
    """A computed tensor from its parts, once they pass every check."""
    check_depth(body, name)
    for stray in free_variables(body) - {*axes, *reduce_axes}:
        if stray.kind != "size":
            remedy = f"wrap it in tw.sum(..., axis={stray})" if stray.kind == "reduce" else "use its own axes"
            raise DefinitionError(f"stage {name} uses the axis {stray}, which it does not run over: {remedy}")
    extents = tuple(axis.extent for axis in axes if axis.extent is not None)
    tensor = Tensor(name, extents, body.dtype, axes, body, reducer, reduce_axes)
    check_reads(tensor)
    return tensor


def check_depth(body: Expr, name: str) -> None:
    levels = depth(body)
    if levels > MAX_DEPTH:
        raise DefinitionError(
            f"stage {name} is nested {levels} deep, above the limit of {MAX_DEPTH}: "
            "use a reduction, or break it into several stages"
        )
    allow_recursion(levels)
