"""Takes memory out of every cache of every core. Streaming through a large buffer would reach only our own core's."""

from ctypes import CFUNCTYPE, c_void_p
from functools import cache

from tilewright.kernels.runtime.loader import LoadedCode, load_ir
from tilewright.kernels.target import host_target

# By architecture: write one line back and drop it; wait for that to finish.
_INSTRUCTIONS = {"x86_64": ("clflush ($0)", "mfence"), "aarch64": ("dc civac, $0", "dsb ish")}

_SOURCE = """
define void @evict(ptr %begin, ptr %end) {{
entry:
  br label %line
line:
  %at = phi ptr [ %begin, %entry ], [ %next, %line ]
  call void asm sideeffect "{0}", "r,~{{memory}}"(ptr %at)
  %next = getelementptr i8, ptr %at, i64 64
  %more = icmp ult ptr %next, %end
  br i1 %more, label %line, label %done
done:
  call void asm sideeffect "{1}", "~{{memory}}"()
  ret void
}}
"""


def evict(address: int, size: int) -> None:
    if size:
        CFUNCTYPE(None, c_void_p, c_void_p)(_code()["evict"])(address - address % 64, address + size)


@cache
def _code() -> LoadedCode:
    return load_ir(_SOURCE.format(*_INSTRUCTIONS[host_target().architecture]), ["evict"])
