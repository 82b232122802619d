"""What a tuning run returns."""

from __future__ import annotations

import html
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from tilewright.storage.wording import duration

if TYPE_CHECKING:
    from tilewright.kernels.expr.workload import Workload
    from tilewright.kernels.runtime.kernel import Kernel
    from tilewright.kernels.schedule.schedule import Schedule
    from tilewright.kernels.target import Target
    from tilewright.storage.records import Champion

Ending: TypeAlias = Literal["trials", "time", "early stopping", "exhausted", "unreached", "interrupted", "failed"]


class TuningError(RuntimeError):
    """A run could not tune one of its workloads. The message names the stage, the workload and the cause."""


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class TuneResult:
    """The outcome for one workload. Times are seconds per call, from the final comparison."""

    workload: Workload
    target: Target
    threads: int
    run: str
    ending: Ending  # why the search stopped; "unreached" if the time ran out before its turn
    schedule: Schedule | None = None  # the winner; None only if the workload failed
    champion: Champion | None = None  # its stored record, if it was timed
    previous: Champion | None = None  # the task's champion before this run
    pinned: bool = False
    trials: int = 0
    failures: Mapping[str, int] = field(default_factory=dict)  # failed trials by error name
    curve: Sequence[tuple[int, float, float]] = ()  # (trials, elapsed, seconds) at each improvement
    error: str | None = None

    @cached_property
    def kernel(self) -> Kernel:
        from tilewright.kernels.backends.compile import build

        if self.schedule is None:
            raise TuningError(self.error)
        return build(self.schedule, threads=self.threads, target=self.target)

    @property
    def seconds(self) -> float | None:
        return self.champion.seconds if self.champion else None

    @property
    def spread(self) -> float | None:
        """Of the winner's timings, as a share of `seconds`."""
        return self.champion.spread if self.champion else None

    @property
    def default_seconds(self) -> float | None:
        return self.champion.default_seconds if self.champion else None

    @property
    def decisions(self) -> Mapping[str, Any]:
        return self.champion.decisions if self.champion else {}

    @property
    def noisy(self) -> bool:
        return self.champion is not None and self.champion.noisy

    @property
    def promoted(self) -> bool:
        """Whether this run changed the store's champion."""
        return self.champion is not None and self.champion.fingerprint != (self.previous and self.previous.fingerprint)

    @property
    def gflops(self) -> float | None:
        flops = self.workload.flops
        return flops / self.seconds / 1e9 if flops and self.seconds else None

    @property
    def speedup(self) -> float | None:
        """Over the default schedule."""
        return self.default_seconds / self.seconds if self.default_seconds and self.seconds else None

    def as_json(self) -> dict[str, Any]:
        plain = "threads run ending seconds gflops spread default_seconds speedup promoted pinned noisy trials error"
        return {
            "workload": self.workload.name,
            "target": self.target.name,
            **{name: getattr(self, name) for name in plain.split()},
            "failures": dict(self.failures),
            "decisions": dict(self.decisions),
        }

    def summary(self) -> dict[str, str]:
        """Readable facts by label."""
        failed = ", ".join(f"{count} {name}" for name, count in self.failures.items())
        facts = {
            "target": f"{self.target.name}, {self.threads} thread{'s' * (self.threads != 1)}",
            "trials": f"{self.trials}" + (f" ({failed})" if failed else "") + _ENDINGS.get(self.ending, ""),
        }
        if self.seconds is not None:
            spread = f" ± {self.spread:.1%}" if self.spread is not None else ""
            speed = f", {self.gflops:.3g} GFLOP/s" if self.gflops else ""
            facts["time"] = duration(self.seconds) + spread + speed + ", on a noisy machine" * self.noisy
            facts["winner"] = "new" if self.promoted else "the pinned one" if self.pinned else "the stored one stays"
        if self.speedup and self.default_seconds:
            facts["default"] = f"{duration(self.default_seconds)}; the winner is {self.speedup:.2f}× as fast"
        if self.error:
            facts["error"] = self.error
        return facts | {"run": self.run}

    def __repr__(self) -> str:
        return "\n".join([self.workload.name, *(f"  {label:8} {text}" for label, text in self.summary().items())])

    def _repr_html_(self) -> str:
        cell = '<{0} style="text-align:left">{1}</{0}>'.format
        rows = (
            f"<tr>{cell('th', label)}{cell('td', html.escape(text))}</tr>" for label, text in self.summary().items()
        )
        loops = f"<details><summary>Loops</summary><pre>{html.escape(str(self.schedule))}</pre></details>"
        title = f"<b>{html.escape(self.workload.name)}</b>"
        return f"{title}<table>{''.join(rows)}</table>{loops if self.schedule else ''}"


@dataclass(frozen=True, repr=False, eq=False)
class RunResult:
    """The outcome of a run: one result for each job, in order."""

    run: str
    status: Literal["completed", "failed", "interrupted"]
    elapsed: float
    results: Sequence[TuneResult]

    def raise_on_failure(self) -> None:
        if errors := [result.error for result in self.results if result.error]:
            raise TuningError("\n".join(errors))

    def as_json(self) -> dict[str, Any]:
        results = [result.as_json() for result in self.results]
        return {"run": self.run, "status": self.status, "elapsed": self.elapsed, "results": results}

    def __repr__(self) -> str:
        return "\n".join(map(repr, self.results))

    def _repr_html_(self) -> str:
        return "".join(result._repr_html_() for result in self.results)


_ENDINGS = {
    "time": ", until the time ran out",
    "early stopping": ", stopped early",
    "exhausted": ", space exhausted",
    "unreached": ", the time ran out before its turn",
    "interrupted": ", interrupted",
}
