"""Fits the polynomials of the vector maths, and rewrites kernels/codegen/maths/coefficients.py.

    python scripts/fit_maths.py

Each is a weighted minimax fit by Remez exchange, in 200-bit arithmetic. The weight turns the polynomial's error into
the relative error of the function that uses it, so the errors printed compare directly with the type's epsilon.
"""

import itertools
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import mpmath
from mpmath import atan, atanh, erf, erfc, exp, expm1, log, mpf, pi, sin, sqrt

mpmath.mp.prec = 200
OUTPUT = Path(__file__).parent.parent / "kernels/codegen/maths/coefficients.py"
MANTISSA_BITS = {"float32": 24, "float64": 53}


class Fit(NamedTuple):
    name: str
    formula: str
    target: Callable[[mpf], mpf]
    weight: Callable[[mpf], mpf]
    shapes: dict[str, tuple[int, mpf, mpf]]  # per type: the number of coefficients, and the interval


HALF_LN2 = log(2) / 2 * 1.001  # the margins allow for a rounded quotient in the range reduction
HALF_PI = pi / 2 + 0.008
ATANH_END = (3 - 2 * sqrt(2)) ** 2 * 1.0001

FITS = [
    Fit(
        "EXP",
        "exp(r) = 1 + r P(r), for |r| <= ln(2) / 2",
        lambda r: expm1(r) / r,
        lambda r: abs(r) / exp(r),
        {"float32": (5, -HALF_LN2, HALF_LN2), "float64": (11, -HALF_LN2, HALF_LN2)},
    ),
    Fit(
        "EXPM1",
        "exp(r) - 1 = r + r^2 P(r), for |r| <= ln(2) / 2",
        lambda r: (expm1(r) - r) / r**2,
        lambda r: r**2 / abs(expm1(r)),
        {"float32": (5, -HALF_LN2, HALF_LN2), "float64": (11, -HALF_LN2, HALF_LN2)},
    ),
    Fit(
        "LOG",
        "log((1 + s) / (1 - s)) = 2 s + s^3 P(s^2), for |s| <= 3 - 2 sqrt(2)",
        lambda z: 2 * (atanh(sqrt(z)) - sqrt(z)) / sqrt(z) ** 3,
        lambda z: z / 2,
        {"float32": (3, 0, ATANH_END), "float64": (7, 0, ATANH_END)},
    ),
    Fit(
        "LOG_EXTENDED",
        "log((1 + s) / (1 - s)) = 2 s + 2/3 s^3 + s^5 P(s^2), to 11 bits more than the type holds",
        lambda z: 2 * (atanh(sqrt(z)) - sqrt(z) - sqrt(z) ** 3 / 3) / sqrt(z) ** 5,
        lambda z: z**2 / 2,
        {"float64": (7, 0, ATANH_END)},
    ),
    Fit(
        "ERF",
        "erf(a) = 1 - exp(-a - a P(a)), from 0 to where erf rounds to 1",
        lambda a: -log(erfc(a)) / a - 1,
        lambda a: a * erfc(a) / erf(a),
        {"float32": (8, 0, mpf(4)), "float64": (24, 0, mpf(6))},
    ),
    Fit(
        "SIN",
        "sin(r) = r + r^3 P(r^2), for |r| <= pi / 2",
        lambda z: (sin(sqrt(z)) - sqrt(z)) / sqrt(z) ** 3,
        lambda z: sqrt(z) ** 3 / sin(sqrt(z)),
        {"float32": (4, 0, HALF_PI**2), "float64": (8, 0, HALF_PI**2)},
    ),
    Fit(
        "ATAN",
        "atan(t) = t + t^3 P(t^2), for |t| <= 1",
        lambda z: (atan(sqrt(z)) - sqrt(z)) / sqrt(z) ** 3,
        lambda z: sqrt(z) ** 3 / atan(sqrt(z)),
        {"float32": (8, 0, mpf(1)), "float64": (21, 0, mpf(1))},
    ),
]


def remez(grid: list[tuple[mpf, mpf, mpf]], powers: range) -> list[mpf]:
    """The coefficients of `powers` with the least weighted error on rows of (x, target, weight)."""
    count = len(powers) + 1
    reference = [round(i * (len(grid) - 1) / count) for i in range(count)]
    for _ in range(40):
        rows = [[grid[i][0] ** p for p in powers] + [(-1) ** n / grid[i][2]] for n, i in enumerate(reference)]
        *coefficients, level = mpmath.lu_solve(rows, [grid[i][1] for i in reference])
        errors = [w * (y - x**powers.start * mpmath.polyval(coefficients[::-1], x)) for x, y, w in grid]
        if max(map(abs, errors)) < 1.05 * abs(level):
            break
        reference = alternating_peaks(errors, count)
    return coefficients


def alternating_peaks(errors: list[mpf], count: int) -> list[int]:
    runs = itertools.groupby(range(len(errors)), key=lambda i: errors[i] > 0)
    peaks = [max(run, key=lambda i: abs(errors[i])) for _, run in runs]
    while len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def fit_rounded(fit: Fit, dtype: str) -> tuple[list[float], mpf]:
    """The coefficients as the type holds them, and the error that they leave."""
    count, low, high = fit.shapes[dtype]
    size = 16 * count
    points = [low + (high - low) * (1 - mpmath.cos(pi * (i + 0.5) / size)) / 2 for i in range(size)]
    grid = [(x, fit.target(x), fit.weight(x)) for x in points]
    exact, rounded = [], []
    for power in range(count):
        # Refit the rest to absorb each rounding. Remez cannot do that for higher powers alone on both sides of zero.
        if not exact or low >= 0:
            exact = remez(grid, range(power, count))
        with mpmath.workprec(MANTISSA_BITS[dtype]):
            rounded.append(float(+exact.pop(0)))
        grid = [(x, y - rounded[-1] * x**power, w) for x, y, w in grid]
    return rounded, max(abs(y * w) for _, y, w in grid)


def main() -> None:
    lines = ['"""Polynomial coefficients, lowest power first. Written by scripts/fit_maths.py: do not edit."""']
    for fit in FITS:
        lines += ["", f"# {fit.formula}", f"{fit.name}: dict[str, tuple[float, ...]] = {{"]
        for dtype in fit.shapes:
            coefficients, error = fit_rounded(fit, dtype)
            print(f"{fit.name} {dtype}: relative error {float(error):.2g}")
            lines += [f"    # relative error {float(error):.2g}", f'    "{dtype}": {tuple(coefficients)},']
        lines.append("}")
    OUTPUT.write_text("\n".join(lines) + "\n")
    subprocess.run([sys.executable, "-m", "ruff", "format", "--quiet", OUTPUT], check=True)


if __name__ == "__main__":
    main()
