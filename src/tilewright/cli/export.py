"""`tilewright export`: writes stored winners as a C library."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tilewright.cli import flags
from tilewright.cli.failures import say
from tilewright.kernels.errors import InputError

if TYPE_CHECKING:
    from tilewright.kernels.export.library import Export
    from tilewright.tasks.tuning.job import Job


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_workloads(parser)
    parser.add_argument("-o", "--output", metavar="DIR", type=Path, required=True, help="made if it does not exist")
    parser.add_argument("--name", metavar="SYMBOL", help="of the files, and of the function if there is one kernel")
    parser.add_argument("--untuned", action="store_true", help="export the best guess where the store has no winner")
    flags.add_winner(parser)


def run(args: argparse.Namespace) -> int:
    from tilewright.cli.winners import jobs_of
    from tilewright.kernels.export.library import write_library
    from tilewright.kernels.export.symbols import checked_symbol

    jobs = jobs_of(args)
    library = _library_name(args.workloads, jobs) if args.name is None else checked_symbol(args.name)
    names = [library] if len(jobs) == 1 and not jobs[0].name else _kernel_names(library, jobs)
    exports = [_choose(name, job, args) for name, job in zip(names, jobs, strict=True)]
    named = {name for name in (args.name, *(job.name for job in jobs)) if name}
    for path in write_library(Path(os.path.expanduser(args.output)), library, exports, named):
        print(path)
    say(f"exported {', '.join(names)}")
    return 0


def _library_name(words: Sequence[str], jobs: Sequence["Job"]) -> str:
    from tilewright.kernels.export.symbols import derived_symbol
    from tilewright.tasks.suite.models import ModelWord, is_model
    from tilewright.tasks.suite.words import is_suite

    if len(words) == 1 and is_model(words[0]):
        return derived_symbol(ModelWord.of(words[0]).path.stem)
    if len(words) == 1 and is_suite(words[0]):
        return derived_symbol(Path(words[0]).stem)
    return derived_symbol(jobs[0].workload.name.partition(":")[0]) if len(jobs) == 1 else "kernels"


def _kernel_names(library: str, jobs: Sequence["Job"]) -> list[str]:
    """A name from the suite stands as it is. Any other is made from the library's and the workload's."""
    from tilewright.kernels.export.symbols import distinct, identifier

    derived = distinct([f"{library}_{identifier(job.workload.name) or 'kernel'}" for job in jobs])
    return [job.name or name for job, name in zip(jobs, derived, strict=True)]


def _choose(name: str, job: "Job", args: argparse.Namespace) -> "Export":
    from tilewright.cli.winners import choose
    from tilewright.kernels.backends import backend_of
    from tilewright.kernels.export.library import Export

    if not backend_of(job.target).links:
        raise InputError("a C library holds code for CPUs only: for a GPU's, use `tilewright show --as ptx`")
    chosen = choose(job, args)
    if champion := chosen.champion:
        return Export(name, chosen.schedule, chosen.target, chosen.threads, champion.seconds, champion.task.machine)
    if not args.untuned:
        raise InputError(f"{chosen.lack}: tune it first, or pass --untuned for a guess")
    say(f"warning: {chosen.note}")
    return Export(name, chosen.schedule, chosen.target, chosen.threads)
