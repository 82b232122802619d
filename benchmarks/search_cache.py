"""For search.py: a builder and runner that measure each program once, and charge every later run what that cost."""

import json
import time
from pathlib import Path
from typing import ClassVar

import tilewright as tw
from tilewright.measure import BuildResult, MeasureInput, MeasureResult
from tilewright.tasks.measure.measurer import ProgramBuilder, ProgramRunner


class CachedDevice(ProgramBuilder, ProgramRunner):
    """`programs` maps fingerprints to real measurements, and lasts in `path`. `trials` logs one run's, by its clock.

    That clock is the real time spent outside this object, on search and the store, plus each batch's recorded timing
    costs, plus its recorded build times dealt out to the real builder's workers.
    """

    scales: ClassVar = {}

    def __init__(self, path: Path, measurer, confirming: bool):
        self.path, self.measurer, self.n_parallel = path, measurer, measurer.builder.n_parallel
        self.programs, self.confirming = read_programs(path), confirming
        self.trials, self._zero = [], time.perf_counter()

    def build(self, inputs, verbose=1):
        return [BuildResult("", (), 0, "", 0.0) for _ in inputs]

    def run(self, inputs, build_results, verbose=1):
        clock = time.perf_counter() - self._zero
        programs = self._measured(inputs)
        workers = [0.0] * self.n_parallel
        for program in programs:
            workers[workers.index(min(workers))] += program["build"]
        clock += max(workers)
        for program in programs:
            clock += program["run"]
            self.trials.append((program["fingerprint"], clock))
        self._zero = time.perf_counter() - clock
        return [result_of(program) for program in programs]

    def compare(self, inputs, build_results):
        """Real only where the winner matters to other runs."""
        if self.confirming:
            return self.measurer.runner.compare(inputs, self.measurer.builder.build(inputs, 0))
        return [result_of(program) for program in self._measured(inputs)]

    def _measured(self, inputs):
        marks = [each.state.fingerprint() for each in inputs]
        if new := {mark: each for mark, each in zip(marks, inputs, strict=True) if mark not in self.programs}:
            scale = self._scale(inputs[0].task)
            builds = self.measurer.builder.build(list(new.values()), 0)
            results = self.measurer.runner.run(list(new.values()), builds, 0)
            with self.path.open("a") as file:
                for (mark, each), built, result in zip(new.items(), builds, results, strict=True):
                    self.programs[mark] = {
                        "fingerprint": mark,
                        "trace": each.state.trace.as_json(),
                        "build": built.time_cost,
                        "run": result.all_cost - built.time_cost,
                        "seconds": result.corrected_seconds * scale if result.ok else None,
                        "error": (int(result.error_no), result.error_msg),
                    }
                    file.write(json.dumps(self.programs[mark]) + "\n")
        return [self.programs[mark] for mark in marks]

    def _scale(self, task):
        """Each process corrects its timings to a scale of its own. The first program relates that to the file's."""
        if self.path not in self.scales:
            self.scales[self.path] = 1.0
            if first := next(iter(self.programs.values()), None):
                again = [MeasureInput(task, tw.Trace.from_json(first["trace"]))]
                (result,) = self.measurer.runner.run(again, self.measurer.builder.build(again, 0), 0)
                self.scales[self.path] = first["seconds"] / result.corrected_seconds
        return self.scales[self.path]


def read_programs(path):
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    if lines and not lines[-1].endswith("\n"):  # the benchmark was killed while writing
        path.write_text("".join(lines := lines[:-1]))
    return {program["fingerprint"]: program for program in map(json.loads, lines)}


def result_of(program):
    if program["seconds"] is None:
        return MeasureResult.failure(*program["error"], program["run"])
    return MeasureResult([program["seconds"]], 0, "", program["build"] + program["run"], time.time())
