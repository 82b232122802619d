"""The runtime's LLVM IR, which needs no C compiler and serves both this process and exported libraries."""

from pathlib import Path

CORE = ("system", "invoke", "scratch", "pool")


def runtime_ir(triple: str, *extras: str) -> str:
    """The text of one module: the core of the runtime for `triple`, and the `extras` among the files of `ir/`."""
    return "\n".join([_prelude(triple), *map(read_ir, (*CORE, *extras))])


def read_ir(name: str) -> str:
    return (Path(__file__).parent / "ir" / f"{name}.ll").read_text()


def _prelude(triple: str) -> str:
    """What differs by processor and operating system."""
    if triple.startswith("x86_64"):
        pause = 'call void asm sideeffect "pause", ""()'
    elif triple.startswith(("aarch64", "arm64")):
        pause = 'call void asm sideeffect "isb", ""()'  # `yield` takes no time on cores without SMT
    else:
        pause = ""
    monotonic_clock, set_signal_mask = (6, 3) if "apple" in triple else (1, 2)
    return f"""
target triple = "{triple}"
@monotonic_clock = internal constant i32 {monotonic_clock}
@set_signal_mask = internal constant i32 {set_signal_mask}
define internal void @relax() {{
  {pause}
  ret void
}}
"""
