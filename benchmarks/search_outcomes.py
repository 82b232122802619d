"""For search.py: what a run would have ended with at each of its trials, and how fast that really is."""

import json
import statistics
import sys
from bisect import insort
from typing import NamedTuple

import tilewright as tw
from tilewright.kernels.target import host_target
from tilewright.measure import MeasureInput, MeasureTask
from tilewright.tasks.tuning.confirmation import CONTENTION, FINALISTS

HEAT = 11  # programs that race at once, beside the default


class Step(NamedTuple):
    """A trial that changed a run's finalists."""

    trials: int
    clock: float
    finalists: tuple[str, ...]


def steps_of(log, programs):
    steps, ranked = [], []
    for count, (mark, clock) in enumerate(log, 1):
        if seconds := programs[mark]["seconds"]:
            insort(ranked, (seconds, mark))
        finalists = tuple(mark for time, mark in ranked[:FINALISTS] if time <= CONTENTION * ranked[:2][-1][0])
        if not steps or finalists != steps[-1].finalists:
            steps.append(Step(count, clock, finalists))
    return steps


class Races:
    """Programs' times as multiples of the default's, from races in which it runs too. They last in `path`.

    Each race's first half picks winners, as a run's final comparison does. Its second half judges them: one timing
    for both would credit a run with its luck.
    """

    def __init__(self, path, workload, programs, default, measurer):
        self.path, self.programs, self.default, self.measurer = path, programs, default, measurer
        self.task = MeasureTask(workload, host_target(), 1)
        self.known = json.loads(path.read_text()) if path.exists() else {}

    def enter(self, marks):
        waiting = sorted(set(marks) - set(self.known))
        for start in range(0, len(waiting), HEAT):
            heat = [self.default, *waiting[start : start + HEAT]]
            rivals = [MeasureInput(self.task, tw.Trace.from_json(self.programs[mark]["trace"])) for mark in heat]
            results = self.measurer.runner.compare(rivals, self.measurer.builder.build(rivals, 0))
            if failures := [result.error_msg for result in results if not result.ok]:
                sys.exit(f"{self.task.workload.name}: a finalist failed when it was timed again: {failures[0]}")
            for mark, result in zip(heat, results, strict=True):
                ratios = [own / default for own, default in zip(result.costs, results[0].costs, strict=True)]
                half = len(ratios) // 2
                self.known[mark] = statistics.median(ratios[:half]), statistics.median(ratios[half:])
            self.path.write_text(json.dumps(self.known))

    def speed_up(self, step):
        """Over the default, of the program that a run which stopped there would keep."""
        _, judged = min(self.known[mark] for mark in (self.default, *step.finalists))
        return 1 / judged
