"""One output's expected values with the band that each may lie in, and the comparison against it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True, eq=False)
class Expected:
    """`values`, `low` and `high` have the output's type. An element with no finite bound may be anything."""

    name: str
    shape: tuple[int, ...]
    sample: tuple[Array, ...] | None  # for each dimension, the indices that were computed; None: all of them
    values: Array
    low: Array
    high: Array

    @classmethod
    def within(
        cls,
        name: str,
        shape: tuple[int, ...],
        dtype: str,
        sample: tuple[Array, ...] | None,
        values: Array,
        tolerance: Array | None,
    ) -> "Expected":
        """Rounding is monotonic, so rounding the band to `dtype` excludes no result that lay inside it."""
        with np.errstate(all="ignore"):
            rounded = np.array(values, dtype, order="C")
            if tolerance is None:
                return cls(name, shape, sample, rounded, rounded, rounded)
            low, high = _band(values, tolerance, rounded)
        return cls(name, shape, sample, rounded, low, high)

    def widened(self, extra_error: float) -> "Expected":
        """Allows `extra_error` times the largest finite magnitude of the output, on top of each tolerance."""
        if self.values.dtype.kind != "f":
            return self
        extra = extra_error * float(np.max(np.abs(self.values), where=np.isfinite(self.values), initial=0))
        return Expected(self.name, self.shape, self.sample, self.values, self.low - extra, self.high + extra)

    def mismatch(self, output: Array) -> str | None:
        """Where and how `output` differs, or None if it does not."""
        if output.shape != self.shape or output.dtype != self.values.dtype:
            return f"{self.name} is {output.dtype}{list(output.shape)}, not {self.values.dtype}{list(self.shape)}"
        got = output if self.sample is None else output[np.ix_(*self.sample)]
        right = (self.low <= got) & (got <= self.high)
        if right.all():
            return None
        right |= np.isnan(got) & (np.isnan(self.values) | (np.isneginf(self.low) & np.isposinf(self.high)))
        if right.all():
            return None
        first = np.unravel_index(np.argmin(right), got.shape)
        index = first if self.sample is None else [rows[at] for rows, at in zip(self.sample, first, strict=True)]
        band = f" ({self.low[first]!s} to {self.high[first]!s})" if self.low[first] < self.high[first] else ""
        return (
            f"{self.name}[{', '.join(map(str, index))}] is {got[first]!s}, expected {self.values[first]!s}{band}; "
            f"{right.size - np.count_nonzero(right)} of {right.size} checked elements differ"
        )


def _band(values: Array, tolerance: Array, rounded: Array) -> tuple[Array, Array]:
    dtype = rounded.dtype
    if dtype.kind == "f":
        tolerance = tolerance + np.finfo(dtype).tiny  # a denormal may be flushed to zero
        low, high = np.array(values - tolerance, dtype, order="C"), np.array(values + tolerance, dtype, order="C")
        unbounded = np.broadcast_to(np.isinf(tolerance), low.shape)
        low[unbounded], high[unbounded] = -np.inf, np.inf
        return low, high
    limits = np.iinfo(dtype)
    may_wrap = (tolerance > 0) & ((values - tolerance < limits.min) | (values + tolerance > limits.max))
    steps = np.where(may_wrap, 0, tolerance).astype(dtype)
    return np.where(may_wrap, limits.min, rounded - steps), np.where(may_wrap, limits.max, rounded + steps)
