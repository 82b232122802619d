"""Shows a run's progress on stderr: a live table on a terminal, plain lines anywhere else."""

import math
import sys
import time
import warnings
from datetime import timedelta
from typing import Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from tilewright.storage.wording import count, duration
from tilewright.tasks.tuning.events import Event, JobFinished, Notice, Progress, RunFinished, RunStarted
from tilewright.tasks.tuning.result import RunResult

_LINE_SECONDS = 5.0  # between two plain lines on one workload


class Display:
    """A listener that shows only warnings, and keeps the result, which an interrupted run cannot return."""

    def __init__(self) -> None:
        self.result: RunResult | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __call__(self, event: Event) -> None:
        if isinstance(event, Notice):
            warnings.warn(event.message, stacklevel=1)
        elif isinstance(event, RunFinished):
            self.result = event.result


class Lines(Display):
    def __init__(self) -> None:
        super().__init__()
        self._printed_at: dict[int, float] = {}

    def __call__(self, event: Event) -> None:
        super().__call__(event)
        match event:
            case RunStarted(run=run, resumed=resumed):
                print(f"{'resuming' if resumed else 'starting'} run {run}", file=sys.stderr)
            case Progress() if event.trials and event.elapsed >= self._printed_at.get(event.task, -math.inf):
                self._printed_at[event.task] = event.elapsed + _LINE_SECONDS
                facts = [count(event.trials, "trial"), _failed(event), _best(event), _left(event.seconds_left)]
                print(f"{event.workload}: {', '.join(filter(None, facts))}", file=sys.stderr)


class LiveTable(Display):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._run: RunStarted | None = None
        self._standings: dict[int, Progress] = {}  # the latest to move comes last
        self._finished: set[int] = set()
        self._deadline: float | None = None
        self._console = console
        # Once a second is enough for a countdown, and takes next to nothing from the kernel being timed.
        self._live = Live(
            console=console, get_renderable=self._render, refresh_per_second=1, transient=True, redirect_stdout=False
        )

    def __enter__(self) -> Self:
        self._live.start(refresh=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def __call__(self, event: Event) -> None:
        super().__call__(event)
        match event:
            case RunStarted():
                self._run = event
            case Progress(task=task, seconds_left=left):
                # A new dict each time, for the display's thread may be reading the old one.
                self._standings = {key: old for key, old in self._standings.items() if key != task} | {task: event}
                self._deadline = None if left is None else time.monotonic() + left
            case JobFinished(task=task):
                self._finished.add(task)
        self._live.refresh()

    def _render(self) -> RenderableType:
        if self._run is None:
            return Text("Starting (a Prefect server takes 10 s or so; --direct needs none)", style="dim")
        name = Column("workload", overflow="ellipsis", max_width=max(20, self._console.width - 58), no_wrap=True)
        table = Table(name, "", Column("trials", justify="right"), "best", "", box=None, header_style="dim")
        recent = list(self._standings.values())[-max(1, self._console.height - 4) :]
        for standing in sorted(recent, key=lambda standing: standing.task):
            limit = self._run.trials[standing.task]
            share = 1 if standing.task in self._finished else standing.trials / limit if limit else None
            bar = "" if share is None else ProgressBar(1, share, width=12)
            tried = f"{standing.trials}/{limit}" if limit else str(standing.trials)
            best = _best(standing).removeprefix("best ")
            table.add_row(Text(standing.workload), bar, tried, Text(best, "bold"), Text(_failed(standing), "yellow"))
        left = _left(self._deadline and self._deadline - time.monotonic())
        facts = [f" run {self._run.run}", f"{len(self._finished)} of {len(self._run.workloads)} done", left]
        return Group(table, Text(", ".join(filter(None, facts)), style="dim"))


def open_display(shown: bool | None) -> Display:
    """None shows progress where somebody is watching: on a terminal or in a notebook."""
    console = Console(stderr=True)
    if shown is False or (shown is None and not console.is_terminal and not console.is_jupyter):
        return Display()
    return LiveTable(console) if console.is_interactive and not console.is_jupyter else Lines()


def _best(standing: Progress) -> str:
    if standing.best_seconds is None:
        return ""
    speed = f"{standing.best_gflops:.1f} GFLOP/s, " if standing.best_gflops else ""
    return f"best {speed}{duration(standing.best_seconds)}"


def _failed(standing: Progress) -> str:
    return f"{standing.failures} failed" if standing.failures else ""


def _left(seconds: float | None) -> str:
    return "" if seconds is None else f"{timedelta(seconds=max(0, round(seconds)))} left".removeprefix("0:")
