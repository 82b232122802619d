"""Searching a sorted table, and sorting along a short axis."""

from collections.abc import Sequence

from tilewright.kernels.expr.define import compute, reduce_axis
from tilewright.kernels.expr.dtypes import INDEX
from tilewright.kernels.expr.functions import minimum, where
from tilewright.kernels.expr.functions import sum as total
from tilewright.kernels.expr.nodes import Tensor
from tilewright.kernels.expr.terms import Term, as_term
from tilewright.kernels.ops.arguments import replaced
from tilewright.kernels.ops.elementwise import fmin, maximum


def search_sorted(table: Tensor, x: Tensor, right: bool) -> Tensor:
    """How many entries of the ascending `table` lie before each element, by bisection. NaN comes last."""
    (length,) = table.shape

    def element(*index: Term) -> Term:
        value, count = x[index], as_term(0).astype(INDEX)
        for bit in reversed(range(length.bit_length())):
            entry = table[minimum(count + (2**bit - 1), length - 1)]
            before = (entry < value) | ((value != value) & (entry == entry))
            before = before | (entry == value) | (value != value) if right else before
            count = where(before & (count <= length - 2**bit), count + 2**bit, count)
        return count

    return compute(x.shape, element, "search")


def ranks(x: Tensor, axis: int) -> Tensor:
    """Where a stable sort would put each element along a short `axis`. NaN comes last."""
    k = reduce_axis(x.shape[axis])

    def element(*index: Term) -> Term:
        own, other = x[index], x[replaced(index, axis, k)]
        less, more = ((a < b) | ((b != b) & (a == a)) for a, b in ((other, own), (own, other)))
        return total((less | (~more & (k < index[axis]))).astype("int32"), k)

    return compute(x.shape, element, "rank")


def in_order(lanes: Sequence[Tensor]) -> list[Tensor]:
    """The tensors sorted element by element, by Batcher's network of exchanges. NaN comes last."""
    lanes, count = list(lanes), len(lanes)
    for p in (1 << bits for bits in range((count - 1).bit_length())):
        for k in (p >> bits for bits in range(p.bit_length())):
            for low in (j + i for j in range(k % p, count - k, 2 * k) for i in range(min(k, count - j - k))):
                if low // (2 * p) == (low + k) // (2 * p):
                    pair = lanes[low], lanes[low + k]
                    lanes[low], lanes[low + k] = fmin(*pair), maximum(*pair)
    return lanes
