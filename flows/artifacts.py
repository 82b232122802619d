"""What a run shows in Prefect's UI: its progress, its winners and its tuning curves."""

import base64
import logging
import time
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any
from uuid import UUID

import httpx
from prefect.artifacts import (
    create_image_artifact,
    create_progress_artifact,
    create_table_artifact,
    update_progress_artifact,
)
from prefect.logging import get_run_logger
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, temporary_settings
from slugify import slugify

from tilewright.kernels.platform.timing_lock import between_timings
from tilewright.storage.store import Store
from tilewright.storage.wording import count, duration
from tilewright.tasks.tuning.events import Event, JobFinished, Notice, Progress, RunFinished, RunStarted
from tilewright.tasks.tuning.result import RunResult, TuneResult

_UPDATE_SECONDS = 10.0
_OUTAGE_SECONDS = 120.0
_BUSY_ATTEMPTS = 4
_CURVES = "Tuning curves: each trial, the best so far, the default schedule (dashed) and NumPy (dotted)"


class Publisher:
    """A listener for one flow run. It never fails or stalls the run for the sake of a server that has gone away."""

    def __init__(self, name: str) -> None:
        self._prefix = slugify(name) or "suite"
        self._logger = get_run_logger()
        self._bar: UUID | None = None
        self._trials: dict[int, int] = {}
        self._next_update = time.monotonic() + _UPDATE_SECONDS

    def __call__(self, event: Event) -> None:
        match event:
            case RunStarted(run=run, workloads=workloads, resumed=resumed):
                verb = "Resuming" if resumed else "Starting"
                self._logger.info("%s run %s of %s", verb, run, count(len(workloads), "workload"))
                self._show_progress(0, "Starting")
            case Progress(task=task, trials=trials, elapsed=elapsed, seconds_left=left):
                self._trials[task] = trials
                if left is not None and time.monotonic() >= self._next_update:
                    text = f"{sum(self._trials.values())} trials, about {duration(max(left, 1))} left"
                    self._show_progress(100 * elapsed / max(elapsed + left, 1e-9), text)
            case Notice(message=message):
                self._logger.warning("%s", message)
            case JobFinished(result=result):
                self._logger.log(logging.ERROR if result.error else logging.INFO, "%s", result)
            case RunFinished(result=result):
                done = sum(each.ending not in ("failed", "interrupted") for each in result.results)
                tried = count(sum(each.trials for each in result.results), "trial")
                self._show_progress(100 * done / len(result.results), f"{tried}, {result.status}")
                self.table("winners", f"Winners of run {result.run}", list(map(_winner, result.results)))

    def table(self, key: str, title: str, rows: Sequence[dict[str, Any]]) -> None:
        self._send(create_table_artifact, list(rows), f"{self._prefix}-{key}", title)

    def curves(self, store: Store, result: RunResult) -> None:
        if find_spec("matplotlib") is None:
            self._logger.info("For the tuning curves, pip install 'tilewright[report]'")
            return
        with between_timings():
            from tilewright.storage.report.charts import tuning_curves

            svg = tuning_curves(store, result.run)
        if svg:
            image = base64.b64encode(svg.encode()).decode()
            self._send(create_image_artifact, f"data:image/svg+xml;base64,{image}", f"{self._prefix}-curves", _CURVES)

    def _show_progress(self, percent: float, text: str) -> None:
        self._next_update = time.monotonic() + _UPDATE_SECONDS
        if self._bar is None:
            self._bar = self._send(create_progress_artifact, percent, f"{self._prefix}-progress", text)
        else:
            self._send(update_progress_artifact, self._bar, percent, text)

    def _send(self, request: Callable[..., Any], *arguments: object) -> Any:
        """Gives None if it fails. A server whose database is busy gets more tries than one that does not answer."""
        for _ in range(_BUSY_ATTEMPTS):
            try:
                with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 1}):
                    return request(*arguments)
            except httpx.HTTPError as error:
                if not (isinstance(error, httpx.HTTPStatusError) and error.response.status_code == 503):
                    break
        self._next_update = time.monotonic() + _OUTAGE_SECONDS
        return None


def _winner(result: TuneResult) -> dict[str, Any]:
    return {
        "workload": result.workload.name,
        "threads": result.threads,
        "target": result.target.name,
        "time": result.seconds and duration(result.seconds),
        "GFLOP/s": result.gflops and round(result.gflops, 1),
        "× default": result.speedup and round(result.speedup, 2),
        "trials": result.trials,
        "winner": result.error or result.summary().get("winner", result.ending),
    }
