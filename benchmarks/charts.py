"""The manual's chart of speedups."""

from collections.abc import Mapping
from pathlib import Path

from tilewright.kernels.platform.machine import machine_class


def draw_speedups(series: Mapping[str, Mapping[str, float]], rival: str, path: Path) -> None:
    """A bar for each case of each series, from 1×: to the right for a win, to the left for a loss."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import FixedLocator

    names = list(dict.fromkeys(name for speedups in series.values() for name in speedups))
    figure = Figure(figsize=(10, 1.3 + 0.2 * len(names) * len(series)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(series)
    for index, (label, speedups) in enumerate(series.items()):
        places = [names.index(name) + (index + 0.5) * height - 0.4 for name in speedups]
        bars = axes.barh(places, [each - 1 for each in speedups.values()], height, left=1, label=label)
        axes.bar_label(bars, [f"{each:.2f}×" for each in speedups.values()], padding=3, fontsize=7)
    axes.set_xscale("log")  # so that a large win does not dwarf a small loss
    axes.xaxis.set_major_locator(FixedLocator([0.1, 0.25, 0.5, 0.8, 1, 1.25, 1.5, 2, 3, 5, 10, 20]))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(names)), names, fontsize=8)
    axes.set(xlabel=f"speed relative to {rival}, on {machine_class().cpu}", ylim=(len(names) - 0.5, -0.5))
    axes.use_sticky_edges = False
    axes.margins(x=0.2)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=len(series), frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    with rc_context({"svg.hashsalt": path.stem, "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
