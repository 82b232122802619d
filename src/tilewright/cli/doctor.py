"""`tilewright doctor`: what this machine offers, what it lacks, and what would make its timings noisy."""

import argparse
import platform
import shutil
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec

from tilewright import __version__
from tilewright.cli.failures import EXTRAS
from tilewright.cli.flags import add_store
from tilewright.kernels.errors import InputError

PROGRAMS = {
    "cc": "export writes no shared library; install gcc or clang",
    "dot": "show draws no SVG or PNG; install Graphviz",
}
TUNING_PACKAGES = ("duckdb", "pyarrow", "optuna", "lightgbm", "prefect")
TEST_KERNEL = "matmul:m=128,n=128,k=128"
STEADY = 0.05


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status 1 means that tuning cannot work here. Noise and missing extras leave it 0."
    add_store(parser)


def run(args: argparse.Namespace) -> int:
    from tilewright.kernels.platform.noise import noise_sources

    noise = noise_sources()  # before our own work shows in the load
    _section("Machine", list(_machine()))
    problems = list(_problems(args.store))
    for target in _targets():
        try:
            timing, unsteady = _trial_timing(target)
        except (RuntimeError, ValueError, OSError) as error:
            problems.append(f"a test kernel for {target} cannot be timed: {error}")
        else:
            _section("Test kernel", [timing])
            noise += unsteady
    _section("Missing (optional)", list(_missing()) or ["nothing"])
    _section("Noise", noise or ["none found"])
    _section("Problems", problems or ["none"])
    return 1 if problems else 0


def _section(title: str, lines: list[str]) -> None:
    print(title, *lines, sep="\n  ", flush=True)


def _machine() -> Iterator[str]:
    from tilewright.kernels.codegen.llvm import llvm_version
    from tilewright.kernels.platform.cores import available_memory
    from tilewright.kernels.platform.cuda import NoGpuError
    from tilewright.kernels.platform.timing_lock import lock_path
    from tilewright.tasks.measure.device import gpu_of, local_device

    device = local_device()
    target, machine = device.target, device.machine
    yield f"versions  Tilewright {__version__}, LLVM {llvm_version()}, Python {platform.python_version()}"
    yield f"class     {machine.key}"
    yield f"target    {target.key}: {target.registers} vector registers of {8 * target.vector_bytes} bits"
    yield f"caches    L1 {target.l1 >> 10} KiB, L2 {target.l2 >> 10} KiB, L3 {target.l3 >> 10} KiB"
    yield f"usable    {device.cores} of {machine.cores} cores, {available_memory() / 2**30:.1f} GiB of memory"
    try:
        gpu = gpu_of(device)
        yield f"gpu       {gpu.machine.cpu}, {gpu.machine.cores} multiprocessors, target {gpu.target.name}"
    except NoGpuError as error:
        yield f"gpu       none ({error})"
    yield f"lock      {lock_path()}"


def _problems(store: str | None) -> Iterator[str]:
    for package in TUNING_PACKAGES:
        if find_spec(package) is None:
            yield f"{package} is not installed: pip install {package}"
    try:
        if find_spec("lightgbm"):
            import_module("lightgbm")  # the one wheel that needs a system library
    except OSError as error:
        yield f"lightgbm does not load ({error}): install OpenMP (libgomp1 on Debian)"
    if find_spec("duckdb") and find_spec("pyarrow"):
        from tilewright.storage.store import Store

        try:
            Store(store).directory.require_writable()
        except (InputError, OSError) as error:
            yield f"{error} (--store or TILEWRIGHT_STORE)"


def _missing() -> Iterator[str]:
    for extra, package in {extra: package for package, extra in EXTRAS.items() if not find_spec(package)}.items():
        yield f"{package}: pip install 'tilewright[{extra}]'"
    for program, consequence in PROGRAMS.items():
        if shutil.which(program) is None:
            yield f"{program}: {consequence}"


def _targets() -> Iterator[str]:
    from tilewright.kernels.platform.cuda import NoGpuError
    from tilewright.kernels.target import host_gpu

    yield "native"
    with suppress(NoGpuError):
        yield host_gpu()[0].name


def _trial_timing(target: str) -> tuple[str, list[str]]:
    """Builds, checks and times a small matmul for a second, as tuning would."""
    from tilewright.kernels.backends.derive import default_schedule
    from tilewright.kernels.ops.specs import workload
    from tilewright.kernels.target import resolve_target
    from tilewright.measure import LocalBuilder, LocalRunner, MeasureInput, MeasureTask, ProgramMeasurer

    task = MeasureTask(workload(TEST_KERNEL), resolve_target(target), threads=1)
    candidate = MeasureInput(task, default_schedule(task.workload, task.target, task.threads))
    with ProgramMeasurer(LocalBuilder(None, 1), LocalRunner(None, repeat=50, min_repeat_ms=20)) as measurer:
        (result,) = measurer.silent_measure(task, [candidate])
    if result.seconds is None:
        raise RuntimeError(result.error_msg)
    where = "one thread" if target == "native" else target
    rate = task.flop_count / result.seconds / 1e9
    unsteady = result.noisy or result.spread > STEADY
    return (
        f"{task.workload.name} on {where}: {rate:.1f} GFLOP/s, correct, spread {result.spread:.1%}",
        ["the test kernel was disturbed: kernels within its spread cannot be told apart"] if unsteady else [],
    )
