"""Data on which a small error shows: whole numbers, with masked regions, outliers, NaN and extreme integers."""

import numpy as np

OUTLIER = 2.0**18  # whole multiples of it, and sums of a few with small numbers, are still exact in float32


def awkward(numbers, shape, dtype, outliers=True):
    values = np.array(numbers.integers(-4, 5, shape)).astype(dtype)
    if values.ndim and numbers.random() < 0.4:
        values[..., numbers.integers(values.shape[-1]) :] = 0
    if values.dtype.kind in "iu":
        limits = np.iinfo(dtype)
        rare = np.array([limits.min, limits.max, limits.max - 1, limits.max // 2 + 1], dtype)
        return np.where(numbers.random(shape) < numbers.choice([0, 0.05, 0.9]), numbers.choice(rare, shape), values)
    rare = [np.nan, np.inf, -np.inf, -0.0, *[OUTLIER, -OUTLIER] * (outliers and dtype != "float16")]
    for _ in range(numbers.integers(3)):
        values.flat[numbers.integers(values.size)] = numbers.choice(rare)
    return values
