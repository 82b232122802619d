"""Whether a run is worth continuing, and whether its timings are worth believing."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tilewright.kernels.outcomes import MeasureErrorNo
from tilewright.tasks.measure.records import MeasureResult

HOPELESS_AFTER = 16  # failures without one success
NOISY_DRIFT = 0.10
NOISY_SHARE = 0.25  # of the timings

REMEDIES = {
    MeasureErrorNo.INSTANTIATION_ERROR: "Check the template or schedule function against this workload.",
    MeasureErrorNo.COMPILE_HOST: "Run `tilewright show WORKLOAD --as asm` to see the compiler fail on its own.",
    MeasureErrorNo.COMPILE_DEVICE: "Leave out --target, or time on a --device that can run that target.",
    MeasureErrorNo.RUNTIME_DEVICE: "Check the memory available, and give inputs= if the kernel reads indices.",
    MeasureErrorNo.WRONG_ANSWER: "If random inputs do not suit the expression, give inputs=, reference= or rtol=.",
    MeasureErrorNo.BUILD_TIMEOUT: "Raise --build-timeout (build_timeout= in Python).",
    MeasureErrorNo.RUN_TIMEOUT: "Raise --run-timeout (run_timeout= in Python).",
    MeasureErrorNo.UNKNOWN_ERROR: "Run `tilewright doctor`; if it finds nothing, please report this message.",
}


class MeasurementError(RuntimeError):
    """Nothing can be measured. The message names the cause and the remedy."""


def explain_failures(results: Sequence[MeasureResult]) -> str:
    """One line on results that all failed: the commonest cause, an example of it, and the remedy."""
    code, count = Counter(MeasureErrorNo(result.error_no) for result in results).most_common(1)[0]
    example = next(result.first_line for result in results if result.error_no == code).rstrip(".")
    cause = code.name.lower().replace("_", " ")
    return f"every candidate failed, {count} of {len(results)} with error {code} ({cause}): {example}. {REMEDIES[code]}"


@dataclass(slots=True)
class Health:
    """Follows the results of one task."""

    timed: int = 0
    disturbed: int = 0
    failures: list[MeasureResult] = field(default_factory=list)  # kept only until the first success

    def add(self, results: Iterable[MeasureResult]) -> None:
        """Raises `MeasurementError` once enough have failed, and none succeeded, to give up."""
        for result in results:
            if result.ok:
                self.timed += 1
                self.disturbed += result.noisy or abs(result.drift - 1) > NOISY_DRIFT
            elif not self.timed:
                self.failures.append(result)
        if len(self.failures) >= HOPELESS_AFTER:
            self.require_success()

    def require_success(self) -> None:
        """Raises `MeasurementError` if every result so far has failed."""
        if self.failures and not self.timed:
            raise MeasurementError(explain_failures(self.failures))

    @property
    def noisy(self) -> bool:
        return self.disturbed > NOISY_SHARE * self.timed
