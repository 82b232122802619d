"""The runtime's LLVM IR, which needs no C compiler and serves both this process and exported libraries."""

from pathlib import Path

from tilewright.kernels.platform.host import host_of

CORE = ("system", "invoke", "scratch", "pool")


def runtime_ir(triple: str, *extras: str) -> str:
    """The text of one module: the core of the runtime for `triple`, and the `extras` among the files of `ir/`."""
    return "\n".join([_prelude(triple), *map(read_ir, (host_of(triple).name, *CORE, *extras))])


def read_ir(name: str) -> str:
    return (Path(__file__).parent / "ir" / f"{name}.ll").read_text()


def _prelude(triple: str) -> str:
    """What differs by processor."""
    if triple.startswith("x86_64"):
        intrinsic, parameter, argument = "llvm.x86.sse2.pause", "", ""
    else:
        intrinsic, parameter, argument = "llvm.aarch64.isb", "i32", "i32 15"  # `yield` is a no-op without SMT
    return f"""
target triple = "{triple}"
declare void @{intrinsic}({parameter})
define internal void @relax() {{
  call void @{intrinsic}({argument})
  ret void
}}
"""
