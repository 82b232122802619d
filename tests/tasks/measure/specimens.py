"""Kernels for `Y = 2 X`, written in LLVM IR so that they can misbehave in ways that our compiler does not."""

import os
import time
from contextlib import suppress
from functools import cache

import psutil

import tilewright as tw
from tilewright.kernels.codegen.compiled import Compiled, pack
from tilewright.kernels.codegen.llvm import compile_ir
from tilewright.kernels.target import host_target
from tilewright.measure import BuildResult, MeasureInput, MeasureTask
from tilewright.tasks.measure.files import save_built

N = 61
PATIENCE = 120  # seconds; tests wait for events, and a busy machine must not fail them

_SOURCE = """
declare i32 @usleep(i32)
declare i32 @open(ptr, i32, ...)
declare i64 @write(i32, ptr, i64)
declare i32 @close(i32)
declare i32 @mkdir(ptr, i32)
declare i32 @rmdir(ptr)
declare i32 @access(ptr, i32)
@path = private constant {path}
@other = private constant {other}
@calls = private global i64 0

define i32 @tw_kernel(ptr %buffers, ptr %sizes, ptr %context) {{
entry:
  %x = load ptr, ptr %buffers
  %y.at = getelementptr ptr, ptr %buffers, i64 1
  %y = load ptr, ptr %y.at
  %reserve = load ptr, ptr %context
  %earlier = load i64, ptr @calls
  %call = add i64 %earlier, 1
  store i64 %call, ptr @calls
  br label %loop
loop:
  %i = phi i64 [ 0, %entry ], [ %next, %loop ]
  %from = getelementptr float, ptr %x, i64 %i
  %value = load float, ptr %from
  %scaled = fmul float %value, {factor}
  %to = getelementptr float, ptr %y, i64 %i
  store float %scaled, ptr %to
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, {count}
  br i1 %more, label %loop, label %after
after:
  {after}
  ret i32 {status}
}}
"""


def doubling(name="doubling", n=N):
    x = tw.placeholder((n,), "float32", name="X")
    return tw.Workload([x], [tw.compute((n,), lambda i: 2 * x[i], name="Y")], name=name)


@cache
def doubling_task():
    return MeasureTask(doubling(), threads=1)


def candidate(task=None):
    task = task or doubling_task()
    return MeasureInput(task, tw.Schedule(task.workload))


def kernel(after="", *, count=N, factor=2.0, status=0, path="", other="", target=None):
    """Scales `count` elements by `factor`, runs the IR in `after`, which may use the strings, and gives `status`."""
    text = _SOURCE.format(after=after, count=count, factor=factor, status=status, path=_text(path), other=_text(other))
    target = target or host_target()
    return Compiled(compile_ir(text, target), "tw_kernel", target, (), False)


def _text(string):
    raw = os.fsencode(string) + b"\0"
    return f"[{len(raw)} x i8] [{', '.join(f'i8 {byte}' for byte in raw)}]"


def store_at(buffer, index):
    return f"%stray = getelementptr float, ptr %{buffer}, i64 {index}\nstore volatile float 1.0, ptr %stray\n"


def load_from(buffer, index):
    return f"%stray = getelementptr float, ptr %{buffer}, i64 {index}\n%seen = load volatile float, ptr %stray\n"


def sleep(seconds):
    return f"call i32 @usleep(i32 {round(seconds * 1e6)})\n"


SEGFAULT = "store volatile i32 1, ptr inttoptr (i64 8 to ptr)\n"
FOR_EVER = f"br label %spin\nspin:\n{sleep(0.001)}br label %spin\nnever:\n"
SCRATCH = "%scratch = call ptr %reserve(ptr %context, i64 256)\n"


def signing(path, letter, then=""):
    """A kernel that appends `letter` to the file at `path` on every call."""
    path.touch()
    append = f"""
        %file = call i32 (ptr, i32, ...) @open(ptr @path, i32 {os.O_WRONLY | os.O_APPEND})
        call i64 @write(i32 %file, ptr @other, i64 1)
        call i32 @close(i32 %file)
    """
    return kernel(append + then, path=path, other=letter)


def counting(path, then=""):
    """A kernel whose calls so far are the size of the file at `path`."""
    return signing(path, ".", then)


def waiting_for(path, *, making):
    """A kernel that makes one folder, then waits until another exists."""
    wait = f"""
        call i32 @mkdir(ptr @other, i32 448)
        br label %look
    look:
        {sleep(0.005)}
        %absent = call i32 @access(ptr @path, i32 0)
        %found = icmp eq i32 %absent, 0
        br i1 %found, label %go, label %look
    go:
    """
    return kernel(wait, path=path, other=making)


def jealous(path, seconds):
    """A kernel that fails if another with the same `path` runs at the same time."""
    enter = "%taken = call i32 @mkdir(ptr @path, i32 448)\n"
    return kernel(enter + sleep(seconds) + "call i32 @rmdir(ptr @path)", status="%taken", path=path)


def built(compiled, time_cost=0.0):
    return BuildResult(save_built(pack(compiled)), (), 0, "", time_cost)


def run(runner, *kernels, task=None):
    return runner.run([candidate(task)] * len(kernels), [built(each) for each in kernels], verbose=0)


def compare(runner, *kernels):
    return runner.compare([candidate()] * len(kernels), [built(each) for each in kernels])


def codes(results):
    return [result.error_no for result in results]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def children(process):
    with suppress(psutil.NoSuchProcess):
        return [child.pid for child in psutil.Process(process).children()]
    return []


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(process).status() == psutil.STATUS_ZOMBIE
    return True
