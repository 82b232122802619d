"""Whether a run is worth continuing, and whether its timings are worth believing."""

from collections import Counter
from collections.abc import Sequence

from tilewright.kernels.outcomes import MeasureErrorNo
from tilewright.tasks.measure.records import MeasureResult

HOPELESS_AFTER = 16  # failures without one success
HOPELESSLY_INVALID = 256  # invalid points cost next to nothing, so a space may offer many before its first kernel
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


def require_success(failures: Sequence[MeasureResult], patient: bool) -> None:
    """Raises `MeasurementError` for a task that has had only these. If `patient`, only once it is hopeless."""
    built = [result for result in failures if result.error_no != MeasureErrorNo.INSTANTIATION_ERROR]
    if len(built) >= HOPELESS_AFTER:
        raise MeasurementError(explain_failures(built))
    if len(failures) >= (HOPELESSLY_INVALID if patient else 1):
        raise MeasurementError(explain_failures(failures))


def is_noisy(results: Sequence[MeasureResult]) -> bool:
    disturbed = [result.noisy or abs(result.drift - 1) > NOISY_DRIFT for result in results if result.ok]
    return sum(disturbed) > NOISY_SHARE * len(disturbed)
