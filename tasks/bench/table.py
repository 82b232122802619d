"""Comparisons as the cells of a table."""

import statistics
from collections.abc import Sequence

from tilewright.storage.wording import duration
from tilewright.tasks.bench.compare import OURS, Comparison
from tilewright.tasks.bench.peers import PEERS


def tabulate(comparisons: Sequence[Comparison]) -> tuple[list[str], list[list[str | int | float | None]]]:
    """The headings and the rows. Each row gives all its rates in one unit: that of the ceiling which binds it."""
    peers = [name for name in PEERS if any(name in each.peers for each in comparisons)]
    headings = ["workload", "threads", "time", "unit", OURS, *peers, "vs best", "ceiling", "of ceiling"]
    rows: list[list[str | int | float | None]] = [
        [
            label(each),
            each.threads,
            f"{duration(each.ours.seconds)} ±{each.ours.spread:.0%}",
            each.unit,
            _rounded(each.rate(each.ours)),
            *(_rounded(each.rate(each.peers[name])) if name in each.peers else None for name in peers),
            f"{each.speedup:.2f}x" if each.speedup else None,
            _rounded(each.ceiling),
            f"{each.share_of_ceiling:.0%}",
        ]
        for each in comparisons
    ]
    return headings, rows


def label(comparison: Comparison) -> str:
    return comparison.workload + (" (const)" if comparison.constants else "")


def verdict(comparisons: Sequence[Comparison]) -> str | None:
    """The geometric mean, the median and the worst case against the best library, if there are several to sum up."""
    speedups = [(each.speedup, label(each)) for each in comparisons if each.speedup]
    if len(speedups) < 2:
        return None
    mean, (lowest, name) = statistics.geometric_mean(speedup for speedup, _ in speedups), min(speedups)
    median = statistics.median(speedup for speedup, _ in speedups)
    worst = f"the lowest is {lowest:.2f}x, for {name}"
    return f"{mean:.2f}x the best library in geometric mean, {median:.2f}x at the median; {worst}"


def _rounded(rate: float) -> float:
    return float(f"{rate:.3g}")
