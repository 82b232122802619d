"""What a language model's attention is made of: rotated positions, and heads that share their keys and values."""

from collections.abc import Callable
from typing import Any

from tilewright.kernels.expr import functions as f
from tilewright.kernels.expr.define import broadcast_index, compute, reduce_axis
from tilewright.kernels.expr.nodes import Tensor
from tilewright.kernels.expr.terms import Term
from tilewright.kernels.ops.normalization import softmax


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Turns pairs in each head of `x[batch, s, heads, size]` by the angles of `cos` and `sin[batch or 1, s, pairs]`.

    A pair is two neighbours if `interleaved`, and else has one element in each half. What lies beyond them stays.
    """
    pairs = cos.shape[-1]

    def element(b: Term, s: Term, h: Term, d: Term) -> Term:
        def turned(pair: Any, first: Any, second: Any, which: int) -> Term:
            at, row = (*broadcast_index(cos, (b, s), skip=1), pair), (b, s, h)
            u, v = x[(*row, first)], x[(*row, second)]
            return v * cos[at] + u * sin[at] if which else u * cos[at] - v * sin[at]

        if interleaved:
            places = d // 2, d // 2 * 2, d // 2 * 2 + 1
            value = f.where(d % 2 == 0, turned(*places, 0), turned(*places, 1))
        else:
            value = f.where(d < pairs, turned(d, d, d + pairs, 0), turned(d - pairs, d - pairs, d, 1))
        return value if 2 * pairs == x.shape[-1] else f.where(d < 2 * pairs, value, x[b, s, h, d])

    return compute(x.shape, element, "rotated")


def write_at(past: Tensor, new: Tensor, starts: Tensor, length: Any) -> Tensor:
    """A cache `[batch, heads, length, size]`: `past` up to each row's start, then `new`, then zeros."""

    def element(b: Term, h: Term, t: Term, d: Term) -> Term:
        place = t - starts[b]
        old = 0 if past.is_empty else f.where(t < past.shape[2], past[b, h, t, d], 0)
        return f.where(place < 0, old, f.where(place < new.shape[2], new[b, h, place, d], 0))

    return compute((*new.shape[:2], length, new.shape[3]), element, "cache")


def grouped_attention(q: Tensor, keys: Tensor, values: Tensor, adjust: Callable[..., Any]) -> Tensor:
    """For `q[batch, s, groups, heads, size]` and caches `[batch, groups, t, size]`; the result is shaped like `q`.

    `adjust(score, b, group, s, head, t)` scales and masks. A group's heads are rows of one product, which so reads the
    cache once.
    """
    batch, length, groups, heads, size = q.shape
    d, r, total = reduce_axis(size, "d"), reduce_axis(keys.shape[2], "t"), keys.shape[2]
    rows = (batch, groups, length, heads)
    scores = compute((*rows, total), lambda b, g, s, h, t: f.sum(q[b, s, g, h, d] * keys[b, g, t, d], d), "scores")
    weights = softmax(compute(scores.shape, lambda *at: adjust(scores[at], *at), "masked"), name="weights")
    mixed = compute((*rows, size), lambda b, g, s, h, e: f.sum(weights[b, g, s, h, r] * values[b, g, r, e], r), "mixed")
    return compute(q.shape, lambda b, s, g, h, e: mixed[b, g, s, h, e], "heads")
