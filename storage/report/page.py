"""Puts the report's page together. Everything stored is escaped, and charts and trees are embedded as images."""

import base64
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from statistics import geometric_mean

import jinja2

from tilewright.kernels.errors import InputError
from tilewright.kernels.version import __version__
from tilewright.kernels.viz.dot import render
from tilewright.kernels.viz.views import tree_dot
from tilewright.storage.files import atomically
from tilewright.storage.replay import replay
from tilewright.storage.report import charts, data
from tilewright.storage.report.data import Winner
from tilewright.storage.store import Store
from tilewright.storage.wording import count, duration

MAX_CHARTED = 48  # winners; the table and the schedules cover them all


@dataclass(frozen=True)
class _Drawn:
    loops: str
    tree: str | None = None


def write_report(store: Store, path: str | os.PathLike[str]) -> None:
    """Replaces the file in one step, so that a web server or a colleague never sees half a page."""
    path = require_replaceable(path)
    page = render_report(store).encode(errors="replace")
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomically(path) as file:
        file.write(page)


def require_replaceable(path: str | os.PathLike[str]) -> Path:
    """The file that `path` leads to, if it is absent, empty or a report."""
    file = Path(path).resolve()
    if file.is_file():
        with file.open("rb") as page:
            head = page.read(2048)
        if not head or (b"<title>Tilewright report, " in head and b"default-src 'none'" in head):
            return file
    elif not file.exists():
        return file
    raise InputError(f"{path} exists and is not a report of Tilewright's: remove it, or name another file")


def render_report(store: Store) -> str:
    winners, runs = data.winners(store), data.recent_runs(store)
    charted = sorted(winners, key=lambda winner: winner.champion.measured_at)[-MAX_CHARTED:]
    tasks = {winner.champion.task for winner in charted}
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"duration": duration, "count": count, "image": _image, "geometric_mean": _geometric_mean}
    environment.filters |= {"curve": charts.curve_chart, "history": charts.history_chart}
    return environment.get_template("page.html").render(
        store=store,
        now=datetime.now(UTC),
        version=__version__,
        winners=winners,
        anchors={winner.champion.task: f"winner-{number}" for number, winner in enumerate(winners)},
        charted=[winner for winner in winners if winner.champion.task in tasks],
        drawn=[_draw(store, winner) for winner in winners],
        regressions=sorted(_regressions(winners), key=lambda pair: pair[1]["measured_at"], reverse=True)[:50],
        several_machines=len({(winner.row["machine"], winner.row["target"]) for winner in winners}) > 1,
        runs=runs,
        outcomes=data.outcomes(store),
        days=data.DAYS_OF_TRIALS,
        damaged=store.directory.skipped,
    )


def _regressions(winners: Sequence[Winner]) -> Iterator[tuple[Winner, data.Row]]:
    return ((winner, row) for winner in winners for row in winner.regressions)


def _draw(store: Store, winner: Winner) -> _Drawn:
    try:
        schedule = replay(store, winner.champion)
    except ValueError as error:
        return _Drawn(f"This winner cannot be rebuilt: {error}")
    try:
        return _Drawn(str(schedule), render(tree_dot(schedule)).decode())
    except (InputError, OSError):  # no Graphviz: the page shows the loops alone
        return _Drawn(str(schedule))


def _image(svg: str) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"


def _geometric_mean(ratios: Iterable[float | None]) -> float | None:
    known = list(filter(None, ratios))
    return geometric_mean(known) if known else None
