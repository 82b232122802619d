"""The report's charts, drawn by Matplotlib as SVG. No global figure is used, so any thread may draw."""

import io
import math
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from itertools import accumulate
from typing import Any

from matplotlib import dates, rc_context, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tilewright.storage.report.data import Winner, winners
from tilewright.storage.store import Store

BLUE, GREEN, ORANGE, RED, GREY, INK = "#2563c9", "#15803d", "#c2670a", "#c62f2f", "#7b8594", "#1c2430"
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # text stays text, in any script that the browser has a font for
    "svg.hashsalt": "tilewright",
    "text.parse_math": False,
    "font.family": "sans-serif",
    "font.size": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.edgecolor": "#c5cbd5",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.labelcolor": GREY,
    "axes.formatter.useoffset": False,
    "grid.color": "#e9ecf1",
    "xtick.color": GREY,
    "ytick.color": GREY,
    "ytick.left": False,
}


def curve_chart(winner: Winner) -> str:
    return _panel(_draw_curve, winner)


def history_chart(winner: Winner) -> str:
    return _panel(_draw_history, winner)


def tuning_curves(store: Store, run: str, limit: int = 12) -> str | None:
    """One SVG with the curves of a run's first `limit` tasks, or None if it has no winner yet."""
    shown = winners(store, run)[:limit]
    if not shown:
        return None
    columns = min(2, len(shown))
    rows = math.ceil(len(shown) / columns)

    def draw(figure: Figure) -> None:
        for position, winner in enumerate(shown):
            row, column = divmod(position, columns)
            axes = figure.add_axes(((column + 0.13) / columns, 1 - (row + 0.83) / rows, 0.82 / columns, 0.65 / rows))
            name = winner.name if len(winner.name) <= 46 else f"{winner.name[:45]}…"
            axes.set_title(f"{name}\n{winner.setting}", loc="left", fontsize=8.5, color=INK)
            _draw_curve(axes, winner)

    return _svg(draw, 4 * columns, 2.6 * rows)


def _panel(draw: Callable[[Axes, Winner], None], winner: Winner) -> str:
    return _svg(lambda figure: draw(figure.add_axes((0.135, 0.19, 0.84, 0.77)), winner), 3.9, 2.1)


def _svg(draw: Callable[[Figure], None], width: float, height: float) -> str:
    text = io.StringIO()
    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws it
        figure = Figure((width, height))
        draw(figure)
        figure.savefig(text, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return text.getvalue()


def _draw_curve(axes: Axes, winner: Winner) -> None:
    numbers = [trial["number"] for trial in winner.trials]
    rates = [winner.rate(trial["seconds"]) if trial["seconds"] else 0.0 for trial in winner.trials]
    passed = [(number, rate) for number, rate in zip(numbers, rates, strict=True) if rate]
    failed = [number for number, rate in zip(numbers, rates, strict=True) if not rate]
    alpha = 0.5 if len(passed) < 200 else 0.25
    axes.plot(*zip(*passed, strict=True), ".", color=BLUE, alpha=alpha, markersize=6, markeredgewidth=0)
    axes.plot(failed, [0] * len(failed), "|", color=RED, markersize=5, clip_on=False)
    axes.step(numbers, list(accumulate(rates, max)), where="post", color=BLUE, linewidth=1.7)
    yardsticks = _draw_yardsticks(axes, winner)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, min_n_ticks=1))
    axes.set_xlabel("trial", labelpad=2)
    _scale(axes, winner, [*rates, *yardsticks])


def _draw_history(axes: Axes, winner: Winner) -> None:
    rates = {night["night"]: winner.rate(night["seconds"]) for night in winner.nights}
    promoted = [night["night"] for night in winner.nights if night["promoted"]]
    slower = [day for row in winner.regressions if (day := row["measured_at"].date()) in rates]
    for days, style, color, size in ((list(rates), ".-", BLUE, 5), (promoted, "^", GREEN, 6), (slower, "v", RED, 7)):
        axes.plot(dates.date2num(days), [rates[day] for day in days], style, color=color, markersize=size)  # type: ignore[no-untyped-call]
    yardsticks = _draw_yardsticks(axes, winner)
    first, last = min(rates), max(rates)
    step = max(1, math.ceil((last - first).days / 4))
    ticks = [last - timedelta(days) for days in range(0, (last - first).days + 1, step)]
    axes.set_xticks(dates.date2num(ticks), [f"{day.day} {day:%b}" for day in ticks])  # type: ignore[no-untyped-call]
    axes.margins(x=0.06)
    _scale(axes, winner, [*rates.values(), *yardsticks])


def _draw_yardsticks(axes: Axes, winner: Winner) -> list[float]:
    rates = []
    for seconds, color, dashes in (
        (winner.champion.default_seconds, GREY, "--"),
        (winner.row["numpy_seconds"], ORANGE, ":"),
    ):
        if seconds:
            rates.append(winner.rate(seconds))
            axes.axhline(rates[-1], color=color, linestyle=dashes, linewidth=1.2, zorder=1)
    return rates


def _scale(axes: Axes, winner: Winner, rates: Sequence[float]) -> None:
    axes.set_ylim(0, 1.1 * (max(rates, default=0) or 1))
    axes.yaxis.set_major_locator(ticker.MaxNLocator(4))
    axes.set_ylabel(winner.unit, labelpad=3)
