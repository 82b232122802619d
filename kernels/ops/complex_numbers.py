"""Complex arithmetic on pairs of real tensors: the real part, then the imaginary one."""

from collections.abc import Callable
from typing import Any, TypeAlias

from tilewright.kernels.expr import functions as f
from tilewright.kernels.expr.define import elementwise
from tilewright.kernels.expr.nodes import Tensor
from tilewright.kernels.expr.terms import Term
from tilewright.kernels.ops import activations
from tilewright.kernels.ops import elementwise as real

Pair: TypeAlias = tuple[Tensor, ...]


def _of_parts(formula: Callable[..., tuple[Any, ...]], count: int = 2) -> Callable[..., Pair]:
    """Makes an operator of a formula that takes and gives the parts of elements."""

    def apply(*operands: Pair) -> Pair:
        parts, name = [part for operand in operands for part in operand], formula.__name__
        return tuple(elementwise(lambda *x, n=n: formula(*x)[n], *parts, name=name) for n in range(count))

    return apply


def bilinear(product: Callable[[Tensor, Tensor], Tensor], x: Pair, y: Pair) -> Pair:
    """Any product of real tensors, such as `matmul`. An operand of one part is real."""
    if len(x) == 1 or len(y) == 1:
        return tuple(product(a, b) for a in x for b in y)
    (a, b), (c, d) = x, y
    return real.subtract(product(a, c), product(b, d)), real.add(product(a, d), product(b, c))


def add(x: Pair, y: Pair) -> Pair:
    return tuple(map(real.add, x, y))


def subtract(x: Pair, y: Pair) -> Pair:
    return tuple(map(real.subtract, x, y))


def multiply(x: Pair, y: Pair) -> Pair:
    return bilinear(real.multiply, x, y)


def negative(x: Pair) -> Pair:
    return tuple(map(real.negative, x))


def conjugate(x: Pair) -> Pair:
    return x[0], real.negative(x[1])


def absolute(x: Pair) -> Pair:
    return (real.hypot(*x),)


@_of_parts
def divide(a: Term, b: Term, c: Term, d: Term) -> tuple[Any, ...]:
    """By Smith's method, which squares nothing and so overflows no sooner than the result."""
    wide = abs(c) >= abs(d)
    large, small, first, second = (f.where(wide, *pair) for pair in ((c, d), (d, c), (a, b), (b, a)))
    ratio = f.where(small == 0, 0, small / large)
    scale, imaginary = large + small * ratio, second - first * ratio
    return (first + second * ratio) / scale, f.where(wide, imaginary, -imaginary) / scale


@_of_parts
def exp(a: Term, b: Term) -> tuple[Any, ...]:
    return f.exp(a) * f.cos(b), f.where(b == 0, b, f.exp(a) * f.sin(b))


def log(x: Pair) -> Pair:
    return activations.log(real.hypot(*x)), activations.arctan2(x[1], x[0])


def sqrt(x: Pair) -> Pair:
    @_of_parts
    def root(a: Term, b: Term, size: Term) -> tuple[Any, ...]:
        large = f.sqrt(0.5 * size + 0.5 * abs(a))
        small = f.where(large == 0, 0, 0.5 * abs(b) / large)
        imaginary = f.where(a >= 0, small, large)
        return f.where(a >= 0, large, small), f.where(real.has_sign(b), -imaginary, imaginary)

    return root(x, absolute(x))


def equal(x: Pair, y: Pair) -> Pair:
    return (real.bitwise_and(*map(real.equal, x, y)),)


def not_equal(x: Pair, y: Pair) -> Pair:
    return (real.bitwise_or(*map(real.not_equal, x, y)),)
