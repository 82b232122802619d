"""What a language model's attention is made of: rotated positions, and heads that share their keys and values."""

from typing import Any, NamedTuple

from tilewright.kernels.expr import functions as f
from tilewright.kernels.expr.define import broadcast_index, compute, elementwise, reduce_axis
from tilewright.kernels.expr.nodes import Tensor
from tilewright.kernels.expr.terms import Term
from tilewright.kernels.index.affine import ONE
from tilewright.kernels.ops.indexing import take
from tilewright.kernels.ops.normalization import softmax


class Scoring(NamedTuple):
    """What becomes of a score before the softmax. No token sees a later one."""

    scale: float
    cap: float  # which scores approach softly, if it is positive
    bias: Tensor | None  # `[batch or 1, heads or 1, s, t]`
    starts: Any  # the place of the first new token: one for all rows, or a tensor of each row's
    window: int  # the places that a token sees, its own included, if that is positive


def positions(starts: Tensor, count: Any) -> Tensor:
    """For each row, `count` consecutive places."""
    return compute((*starts.shape, count), lambda b, s: starts[b] + s, "positions")


def starts_of(last: Tensor, count: Any, least: Any, choices: Any) -> Tensor:
    """Where `count` tokens begin that end at `last`. A look-up, so that a place beyond the `choices` fails the call."""
    places = compute((choices,), lambda at: (at + least).astype("int64"), "places")
    return take(places, elementwise(lambda at: at.astype("int64") + 1 - (count + least), last))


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


def grouped_attention(q: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
    """For `q[batch, s, groups, heads, size]` and caches `[batch, groups, t, size]`; the result is shaped like `q`.

    A group's heads are rows of one product, which so reads the cache once.
    """
    batch, length, groups, heads, size = q.shape
    d, r, total = reduce_axis(size, "d"), reduce_axis(keys.shape[2], "t"), keys.shape[2]
    rows, (scale, cap, bias, starts, window) = (batch, groups, length, heads), scoring

    def adjust(score: Term, b: Term, group: Term, s: Term, head: Term, t: Term) -> Any:
        score = f.tanh(score * scale / cap) * cap if cap > 0 else score * scale
        if bias:
            row = (
                at if extent != ONE else 0
                for at, extent in zip((b, group * heads + head), bias.extents[:2], strict=True)
            )
            score += bias[(*row, s, t)].astype("float32")
        if isinstance(starts, Tensor):
            place, own = t.astype("int32"), (s + starts[b]).astype("int32")  # as wide as a score, and as the lengths
        else:
            place, own = t, s + starts
        return f.where((place <= own) & (place > own - window) if window > 0 else place <= own, score, -float("inf"))

    scores = compute((*rows, total), lambda b, g, s, h, t: f.sum(q[b, s, g, h, d] * keys[b, g, t, d], d), "scores")
    weights = softmax(compute(scores.shape, lambda *at: adjust(scores[at], *at), "masked"), name="weights")
    mixed = compute((*rows, size), lambda b, g, s, h, e: f.sum(weights[b, g, s, h, r] * values[b, g, r, e], r), "mixed")
    return compute(q.shape, lambda b, s, g, h, e: mixed[b, g, s, h, e], "heads")
