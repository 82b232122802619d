"""One output's expected values with the band that each may lie in, and the comparison against it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.kernels.expr.dtypes import computed_in, is_float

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
        error: Array | None,
    ) -> "Expected":
        """For an error that the reference derived."""
        with np.errstate(all="ignore"):
            rounded = np.array(values, dtype, order="C")
            low, high = (rounded, rounded) if error is None else _band(values, error, rounded)
        return cls(name, shape, sample, rounded, low, high)

    def tolerating(self, rtol: float, atol: float) -> "Expected":
        """With the user's tolerance in place of the band, and nothing on top of it."""
        values = self.values
        with np.errstate(all="ignore"):
            slack = atol + rtol * np.nan_to_num(np.abs(values.astype(np.float64)), posinf=0)
            if not is_float(values.dtype.name):
                low, high = _integer_band(values, slack)
                return replace(self, low=low, high=high)
            low, high = (np.array(values + side * slack, values.dtype) for side in (-1, 1))
            low = np.where(values.astype(np.float64) - low > slack, np.nextafter(low, values), low)
            high = np.where(high - values.astype(np.float64) > slack, np.nextafter(high, values), high)
        return replace(self, low=low, high=high)

    def widened(self, extra_error: float) -> "Expected":
        """Allows `extra_error` times the largest finite magnitude of the output, on top of each tolerance."""
        if not is_float(self.values.dtype.name):
            return self
        extra = extra_error * float(np.max(np.abs(self.values), where=np.isfinite(self.values), initial=0))
        return replace(self, low=self.low - extra, high=self.high + extra)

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


def _band(values: Array, error: Array, rounded: Array) -> tuple[Array, Array]:
    """Rounding is monotonic, so rounding the band to the output's type excludes no result that lay inside it."""
    dtype = rounded.dtype
    if not is_float(dtype.name):
        return _integer_band(rounded, error)
    error = error + np.finfo(computed_in(dtype.name)).tiny  # a denormal may be flushed to zero
    low, high = np.array(values - error, dtype, order="C"), np.array(values + error, dtype, order="C")
    unbounded = np.broadcast_to(np.isinf(error), low.shape)
    low[unbounded], high[unbounded] = -np.inf, np.inf
    return low, high


def _integer_band(values: Array, slack: Array) -> tuple[Array, Array]:
    """It stops at the ends of the type. Unsigned arithmetic measures the way there without overflow."""
    least, most = (0, 1) if values.dtype == bool else (np.iinfo(values.dtype).min, np.iinfo(values.dtype).max)
    start = values.astype(np.uint64)
    steps = np.where(slack < 2.0**64, np.asarray(slack).astype(np.uint64), np.uint64(2**64 - 1))
    down, up = np.minimum(steps, start - np.uint64(least % 2**64)), np.minimum(steps, np.uint64(most) - start)
    return np.asarray(start - down).astype(values.dtype), np.asarray(start + up).astype(values.dtype)
