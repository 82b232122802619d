"""Checks the shapes of a call, and reads its symbolic sizes from them."""

from collections.abc import Mapping

from tilewright.kernels.expr.nodes import Tensor, Var
from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.index.affine import Affine
from tilewright.kernels.runtime.arrays import ArgumentError

Shape = tuple[int, ...]
Sizes = dict[Var, int]


def solve_sizes(shapes: Mapping[Tensor, Shape]) -> Sizes:
    """The sizes that the inputs' shapes imply. The first extent that determines a size does."""
    equations = []
    for tensor, shape in shapes.items():
        if len(shape) != tensor.ndim:
            raise _mismatch("input", tensor, shape, {})
        equations += [(extent, actual) for extent, actual in zip(tensor.extents, shape, strict=True) if extent.terms]
    sizes: Sizes = {}
    while solved := next(filter(None, (_solve(extent, actual, sizes) for extent, actual in equations)), None):
        sizes |= solved
    for tensor, shape in shapes.items():
        check_shape("input", tensor, shape, sizes)
    return sizes


def check_shape(role: str, tensor: Tensor, shape: Shape, sizes: Sizes) -> None:
    """Extents that `sizes` leave open are not checked."""
    if 0 in shape:
        raise ArgumentError(f"{role} {tensor.name} is empty, of shape {shape}: it must be {_describe(tensor, {})}")
    pairs = zip(tensor.extents, shape, strict=False)
    wrong = any(extent.variables <= sizes.keys() and extent.evaluate(sizes) != actual for extent, actual in pairs)
    if wrong or len(shape) != tensor.ndim:
        raise _mismatch(role, tensor, shape, sizes)


def shape_at(tensor: Tensor, sizes: Sizes) -> Shape:
    return tuple(int(extent.evaluate(sizes)) for extent in tensor.extents)


def doubtful_extents(workload: Workload) -> list[Affine]:
    """The extents, such as `n - 2`, that small sizes would make empty. Generated code assumes that none is."""
    extents = [extent for tensor in workload.tensors for extent in tensor.extents]
    extents += [axis.extent for tensor in workload.tensors for axis in tensor.reduce_axes if axis.extent is not None]
    return [extent for extent in dict.fromkeys(extents) if extent.lo < 1]


def check_sizes(workload: Workload, sizes: Sizes) -> None:
    for extent in doubtful_extents(workload):
        if extent.evaluate(sizes) < 1:
            raise ArgumentError(
                f"the inputs are too small for {workload.name}: the extent `{extent}` is empty at {_values(sizes)}"
            )


def _solve(extent: Affine, actual: int, sizes: Sizes) -> Sizes | None:
    unknown = list(extent.variables - sizes.keys())
    if len(unknown) != 1 or not (step := extent.stride(unknown[0])):
        return None
    # A size that is not whole, or below 1, comes out as one that fails the check of the shapes.
    return {unknown[0]: max(1, (actual - int(extent.evaluate(sizes | {unknown[0]: 0}))) // step)}


def _mismatch(role: str, tensor: Tensor, shape: Shape, sizes: Sizes) -> ArgumentError:
    return ArgumentError(f"{role} {tensor.name} must have shape {_describe(tensor, sizes)}, not {shape}")


def _describe(tensor: Tensor, sizes: Sizes) -> str:
    used = {size: value for size, value in sizes.items() if any(size in e.variables for e in tensor.extents)}
    return str(tensor.extents) + (f" with {_values(used)}" if used else "")


def _values(sizes: Sizes) -> str:
    return ", ".join(f"{size.name}={value}" for size, value in sizes.items())
