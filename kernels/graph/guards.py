"""What a graph takes for granted about its symbolic sizes.

A question that has no answer for all sizes, such as whether a slice is cut short, is answered for an example. The
answer becomes a guard, and a call that fails a guard gets a graph of its own.
"""

from collections.abc import Mapping
from functools import lru_cache

from tilewright.kernels.index.affine import Affine, Var, affine
from tilewright.kernels.index.polynomials import identical
from tilewright.kernels.index.prove import provable


class CallNeeded(Exception):
    """Only the inputs of a call can answer. The message completes "Reshape with ..."."""


class Guards:
    """`examples` has a value for each free size. They are `actual` if they come from a call, and else only typical."""

    def __init__(self, examples: Mapping[Var, int], actual: bool) -> None:
        self.examples, self.actual = dict(examples), actual
        self.claims: dict[Affine, None] = {}  # each is at least 0
        self._derived: dict[Var, Affine] = {}

    def resolved(self, size: Affine) -> Affine:
        """In terms of the free sizes."""
        return size.substitute(self._derived)

    def example(self, size: Affine) -> int:
        return int(self.resolved(size).evaluate(self.examples))

    def holds(self, claim: Affine) -> bool:
        """Whether `claim >= 0`."""
        return self._settled(claim, self.example(claim) >= 0)

    def assume(self, claim: Affine) -> bool:
        """As `holds`, for what is true of any ordinary call, though it may not be of typical sizes taken at random."""
        return self._settled(claim, not self.actual or self.example(claim) >= 0)

    def assume_equal(self, left: Affine, right: Affine) -> bool:
        return identical(left, right) or (self.assume(left - right) and self.assume(right - left))

    def fixed(self, size: Affine) -> int:
        """The number that `size` must be."""
        if self.resolved(size).terms and not self.actual:
            raise CallNeeded("a size that must be known before it is compiled")
        self.assume_equal(size, affine(value := self.example(size)))
        return value

    def derive(self, definition: Affine) -> Affine:
        """A new size that stands for `definition`. That it is at least 1 then needs no proof."""
        self.assume(definition - 1)
        size = Var(f"derived{len(self._derived)}")
        self._derived[size] = self.resolved(definition)
        return affine(size)

    def _settled(self, claim: Affine, guess: bool) -> bool:
        if (truth := truth_of(claim := self.resolved(claim))) is not None:
            return truth
        self.claims[claim if guess else -claim - 1] = None
        return guess


@lru_cache(maxsize=1024)  # every block of a model asks the same
def truth_of(claim: Affine) -> bool | None:
    """Whether `claim >= 0`, if that is the same at all sizes."""
    return True if provable(claim) else False if provable(-claim - 1) else None
