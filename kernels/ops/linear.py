"""Matrix products, and the operators that are built round them."""

from collections.abc import Callable

from tilewright.kernels.errors import DefinitionError
from tilewright.kernels.expr import functions
from tilewright.kernels.expr.define import compute, reduce_axis
from tilewright.kernels.expr.nodes import Tensor
from tilewright.kernels.expr.terms import Term
from tilewright.kernels.ops.arguments import check_float, check_rank, check_same_extent
from tilewright.kernels.ops.elementwise import bias_add, broadcast_index, broadcast_shape, elementwise
from tilewright.kernels.ops.normalization import softmax, softmax_parts


def matmul(a: Tensor, b: Tensor, transpose_b: bool = False, name: str = "matmul") -> Tensor:
    """`a[..., m, k] @ b[..., k, n]`, or `b[..., n, k]` if transposed. Leading dimensions broadcast, as in NumPy."""
    if min(a.ndim, b.ndim) < 2:
        raise DefinitionError(f"{name} takes tensors of two dimensions or more, not {a!r} and {b!r}")
    check_same_extent(name, a, -1, b, -1 if transpose_b else -2)
    shape = [*broadcast_shape(name, (a, b), skip=2), a.shape[-2], b.shape[-2 if transpose_b else -1]]
    k = reduce_axis(a.shape[-1])

    def element(*index: Term) -> Term:
        *batch, i, j = index
        left = a[(*broadcast_index(a, batch, skip=2), i, k)]
        right = b[(*broadcast_index(b, batch, skip=2), *((j, k) if transpose_b else (k, j)))]
        return functions.sum(left * right, k)

    # A stage's loops are named after its function's parameters.
    named: dict[int, Callable[..., Term]] = {2: lambda i, j: element(i, j), 3: lambda b, i, j: element(b, i, j)}
    return compute(shape, named.get(len(shape), element), name)


def batch_matmul(a: Tensor, b: Tensor, name: str = "batch_matmul") -> Tensor:
    check_rank("batch_matmul", 3, a, b)
    return matmul(a, b, name=name)


def dense(x: Tensor, weights: Tensor, bias: Tensor | None = None, name: str = "dense") -> Tensor:
    """`x[..., m, k] @ weights[n, k].T + bias[n]`."""
    check_rank("dense", 2, weights)
    product = matmul(x, weights, transpose_b=True, name=name)
    return product if bias is None else bias_add(product, bias, name=f"{name}_bias")


def attention(q: Tensor, k: Tensor, v: Tensor, name: str = "attention") -> Tensor:
    """`softmax(q @ k.T / sqrt(dim)) @ v` over the last two dimensions."""
    check_float("attention", q)
    scores = matmul(q, k, transpose_b=True, name=f"{name}_scores")
    scaled = elementwise(lambda score: score * q.shape[-1] ** -0.5, scores, name=f"{name}_scaled")
    powers, scale = softmax_parts(scaled, -1, f"{name}_weights")
    mixed = matmul(powers, v, name=f"{name}_mixed")
    if mixed.extents[:-1] != powers.extents[:-1]:  # the values broadcast the weights
        return matmul(softmax(scaled, name=f"{name}_weights"), v, name=name)
    return compute(mixed.shape, lambda *index: mixed[index] * scale(index), name)  # fewer results than weights
