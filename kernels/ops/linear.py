"""Matrix products, and the operators that are built round them."""

from tilewright.kernels.expr.arrays import matmul as matmul
from tilewright.kernels.expr.define import compute, elementwise
from tilewright.kernels.expr.nodes import Tensor
from tilewright.kernels.ops.arguments import check_float, check_rank
from tilewright.kernels.ops.elementwise import bias_add
from tilewright.kernels.ops.normalization import softmax, softmax_parts


def batch_matmul(a: Tensor, b: Tensor, name: str = "batch_matmul") -> Tensor:
    """`a[..., m, k] @ b[..., k, n]`. Leading dimensions broadcast."""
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
