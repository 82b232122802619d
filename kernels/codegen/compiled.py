"""Machine code, and the version of what makes it."""

from dataclasses import dataclass

from tilewright.kernels.target import Target

CODEGEN_VERSION = 2  # a test has it raised when a trace compiles to other code: stored timings then only guide


@dataclass(frozen=True, slots=True)
class Compiled:
    """A position-independent object, or PTX. `prepared` are the bytes of each buffer that `SYMBOL_prepare` fills."""

    object_code: bytes
    symbol: str
    target: Target
    prepared: tuple[int, ...]
    parallel: bool
    extra_error: float = 0.0  # that algebraic rewrites declare, as a share of an output's largest magnitude
