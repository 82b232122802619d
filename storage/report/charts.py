"""The report's charts, as SVG that takes its colours from the page, so that they follow its dark mode."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape
from itertools import accumulate
from pathlib import Path

from tilewright.storage.report import data
from tilewright.storage.report.data import Winner
from tilewright.storage.store import Store
from tilewright.storage.wording import duration

WIDTH, HEIGHT = 360, 170
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, WIDTH - 10, 18, HEIGHT - 22


class _Plot:
    """Values from 0 up, at evenly spaced places."""

    def __init__(self, places: int, values: Iterable[float], label: Callable[[float], str], unit: str = "") -> None:
        highest = max(values, default=0) or 1
        power = 10 ** math.floor(math.log10(highest / 4))
        step = next(power * factor for factor in (1, 2, 5, 10) if 4 * power * factor >= highest)
        ticks = [step * number for number in range(math.ceil(highest / step) + 1)]
        self._places, self._top = places, ticks[-1]
        self.parts = [_text(_LEFT, 10, unit, "start")]
        for tick in ticks:
            self.level(tick, "grid")
            self.parts.append(_text(_LEFT - 6, self._y(tick) + 4, label(tick) if tick else "0", "end"))

    def level(self, value: float, style: str) -> None:
        self.parts.append(f'<path class="{style}" d="M{_LEFT} {self._y(value):.1f}H{_RIGHT}"/>')

    def dots(self, values: Mapping[int, float], style: str) -> None:
        steps = "".join(f"M{self._x(place):.0f} {self._y(value):.0f}h0" for place, value in values.items())
        self.parts.append(f'<path class="dots {style}" d="{steps}"/>')

    def line(self, values: Sequence[float]) -> None:
        """Each value holds until the next."""
        turns = [place for place, value in enumerate(values) if not place or value != values[place - 1]]
        steps = "".join(f"H{self._x(place):.1f}V{self._y(values[place]):.1f}" for place in turns)
        start, end = f"M{self._x(0):.1f} {self._y(values[0]):.1f}", f"H{self._x(len(values) - 1):.1f}"
        self.parts.append(f'<path class="line" d="{start}{steps}{end}"/>')

    def svg(self, title: str, first: str, last: str) -> str:
        ends = [_text(_LEFT, HEIGHT - 5, first, "start"), _text(_RIGHT, HEIGHT - 5, last, "end")]
        frame = f'class="chart" role="img" aria-label="{escape(title)}" viewBox="0 0 {WIDTH} {HEIGHT}"'
        return f"<svg {frame}>{''.join(self.parts + ends)}</svg>"

    def _x(self, place: int) -> float:
        return _LEFT + 6 + (_RIGHT - _LEFT - 12) * (place / (self._places - 1) if self._places > 1 else 0.5)

    def _y(self, value: float) -> float:
        return float(_BOTTOM - (_BOTTOM - _TOP) * value / self._top)


def curve_chart(winner: Winner) -> str:
    rates = [winner.rate(seconds) if seconds else 0.0 for seconds in winner.trials]
    default = winner.rate(winner.row["default_seconds"]) if winner.row["speedup"] else 0.0
    plot = _Plot(len(rates), [*rates, default], "{:g}".format, winner.unit)
    if default:
        plot.level(default, "dashed")
    plot.dots({place: rate for place, rate in enumerate(rates) if rate}, "trial")
    plot.dots({place: rate for place, rate in enumerate(rates) if not rate}, "bad")
    plot.line(list(accumulate(rates, max)))
    return plot.svg(f"Tuning curve of {winner.row['workload']}", "first trial", f"{len(rates):,} trials")


def history_chart(winner: Winner) -> str:
    rows = winner.history
    times = [row["seconds"] for row in rows]
    plot = _Plot(len(rows), times, duration)
    plot.line(times)
    plot.dots(dict(enumerate(times)), "plain")
    plot.dots({place: times[place] for place, row in enumerate(rows) if row["outcome"] == "promoted"}, "good large")
    first, last = (f"{row['measured_at']:%d %b %H:%M}" for row in (rows[0], rows[-1]))
    return plot.svg(f"History of {winner.row['workload']}", first, last)


def tuning_curves(store: Store, run: str, limit: int = 12) -> str | None:
    """A picture of its own with the curves of a run's first `limit` tasks, or None if it has no winner yet."""
    shown = [winner for winner in data.winners(store) if winner.row["run"] == run][: 4 * limit]
    data.add_trials(store, shown, run)
    if not (shown := [winner for winner in shown if winner.trials][:limit]):
        return None
    columns, height, parts = min(2, len(shown)), HEIGHT + 44, []
    for position, winner in enumerate(shown):
        y, x = position // columns * height, position % columns * WIDTH
        name = winner.row["workload"]
        parts += [
            _text(x + 8, y + 18, name if len(name) <= 52 else f"{name[:51]}…", "start"),
            _text(x + 8, y + 32, winner.setting, "start"),
        ]
        parts.append(f'<svg x="{x}" y="{y + 38}" width="{WIDTH}" height="{HEIGHT}">{curve_chart(winner)}</svg>')
    width, height = columns * WIDTH, math.ceil(len(shown) / columns) * height
    style = Path(__file__).with_name("colours.css").read_text(encoding="utf-8")
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" class="chart" width="{width}" height="{height}">'
        f'<style>{style}</style><rect width="100%" height="100%" style="fill: var(--card)"/>{"".join(parts)}</svg>'
    )


def _text(x: float, y: float, text: str, anchor: str) -> str:
    visible = "".join(letter if letter.isprintable() else " " for letter in text)  # XML has no control characters
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(visible)}</text>'
