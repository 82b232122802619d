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
    from tilewright.tasks.suite.entry import Entry


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_workloads(parser)
    parser.add_argument("-o", "--output", metavar="DIR", type=Path, required=True, help="made if it does not exist")
    parser.add_argument("--name", metavar="SYMBOL", help="of the files, and of the function if there is one kernel")
    parser.add_argument("--untuned", action="store_true", help="export the best guess where the store has no winner")
    flags.add_winner(parser)


def run(args: argparse.Namespace) -> int:
    from tilewright.cli.winners import entries_of
    from tilewright.kernels.export.library import write_library
    from tilewright.kernels.export.symbols import checked_symbol

    entries = entries_of(args)
    library = _library_name(args.workloads, entries) if args.name is None else checked_symbol(args.name)
    names = [library] if len(entries) == 1 and not entries[0].name else _kernel_names(library, entries)
    exports = [_choose(name, entry, args) for name, entry in zip(names, entries, strict=True)]
    named = {name for name in (args.name, *(entry.name for entry in entries)) if name}
    for path in write_library(Path(os.path.expanduser(args.output)), library, exports, named):
        print(path)
    say(f"exported {', '.join(names)}")
    return 0


def _library_name(words: Sequence[str], entries: Sequence["Entry"]) -> str:
    from tilewright.kernels.export.symbols import derived_symbol
    from tilewright.tasks.suite.models import ModelWord, is_model
    from tilewright.tasks.suite.words import is_suite

    if len(words) == 1 and is_model(words[0]):
        return derived_symbol(ModelWord.of(words[0]).path.stem)
    if len(words) == 1 and is_suite(words[0]):
        return derived_symbol(Path(words[0]).stem)
    return derived_symbol(entries[0].workload.name.partition(":")[0]) if len(entries) == 1 else "kernels"


def _kernel_names(library: str, entries: Sequence["Entry"]) -> list[str]:
    """A name from the suite stands as it is. Any other is made from the library's and the workload's."""
    from tilewright.kernels.export.symbols import distinct, identifier

    derived = distinct([f"{library}_{identifier(entry.workload.name) or 'kernel'}" for entry in entries])
    return [entry.name or name for entry, name in zip(entries, derived, strict=True)]


def _choose(name: str, entry: "Entry", args: argparse.Namespace) -> "Export":
    from tilewright.cli.winners import choose
    from tilewright.kernels.backends import backend_of
    from tilewright.kernels.export.library import Export

    if not backend_of(entry.target).links:
        raise InputError("a C library holds code for CPUs only: for a GPU's, use `tilewright show --as ptx`")
    chosen = choose(entry, args)
    if champion := chosen.champion:
        return Export(name, chosen.schedule, chosen.target, chosen.threads, champion.seconds, champion.task.machine)
    if not args.untuned:
        raise InputError(f"{chosen.lack}: tune it first, or pass --untuned for a guess")
    say(f"warning: {chosen.note}")
    return Export(name, chosen.schedule, chosen.target, chosen.threads)
