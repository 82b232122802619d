"""What a graph takes for granted about its symbolic sizes.

A question that has no answer for all sizes, such as whether a slice is cut short, is answered for an example. The
answer becomes a guard, and a call that fails a guard gets a graph of its own.
"""

from collections.abc import Mapping
from functools import lru_cache
from itertools import cycle

import numpy as np

from tilewright.kernels.index.affine import Affine, Var, affine
from tilewright.kernels.index.polynomials import identical
from tilewright.kernels.index.prove import provable

_PROBES = (1, 1, 1), (2, 3, 5), (1792, 448, 896), (97, 211, 3)  # values that the sizes take in turns
_MOST_STEPS = 40  # of a proof that only saves a guard


class CallNeeded(Exception):
    """Only the inputs of a call can answer. The message completes "Reshape with ..."."""


class SameSize(Exception):
    """Two of the inputs' dimensions, its `args`, must be equal. A graph that knows so from the start is simpler."""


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
        if identical(left, right):
            return True
        gap = left - right
        sizes = [size.name for size in self.examples if gap.terms.get(size) in (1, -1)]
        paired = len(sizes) == len(gap.terms) == 2 and not gap.offset and not sum(gap.terms.values())
        if paired and (not self.actual or self.example(gap) == 0):
            raise SameSize(*sizes)
        return self.assume(gap) and self.assume(-gap)

    def fixed(self, size: Affine) -> int:
        """The number that `size` must be."""
        if self.resolved(size).terms and not self.actual:
            raise CallNeeded("a size that must be known before it is compiled")
        self.assume_equal(size, affine(value := self.example(size)))
        return value

    def derive(self, definition: Affine) -> Affine:
        """A new size that stands for `definition`. That it is at least 1 then needs no proof."""
        self.assume(definition - 1)
        meaning = self.resolved(definition)
        known = (size for size, each in self._derived.items() if each == meaning)
        size = next(known, Var(f"derived{len(self._derived)}"))
        self._derived[size] = meaning
        return affine(size)

    def _settled(self, claim: Affine, guess: bool) -> bool:
        if (truth := truth_of(claim := self.resolved(claim))) is not None:
            return truth
        self.claims[claim if guess else -claim - 1] = None
        return guess


@lru_cache(maxsize=1024)  # every block of a model asks the same
def truth_of(claim: Affine) -> bool | None:
    """Whether `claim >= 0`, if that is the same at all sizes."""
    if claim.lo >= 0 or claim.hi < 0:
        return claim.lo >= 0
    sizes = sorted(claim.variables, key=repr)
    with np.errstate(all="ignore"):
        seen = {bool(claim.evaluate(dict(zip(sizes, cycle(probe)))) >= 0) for probe in _PROBES}
    truth = seen.pop()
    return truth if not seen and provable(claim if truth else -claim - 1, (), _MOST_STEPS) else None
