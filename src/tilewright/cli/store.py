"""`tilewright store`: checks, compacts and merges stores, and prints their views for other tools."""

import argparse
from typing import TYPE_CHECKING

from tilewright.cli import flags
from tilewright.cli.failures import say
from tilewright.kernels.errors import InputError

if TYPE_CHECKING:
    from tilewright.storage.store import Store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        choices=("check", "compact", "merge", "views"),
        help="check: find damage (exit status 1 if any); compact: join small files; "
        "merge: copy the SOURCE stores into this one; views: print SQL that opens the views in any DuckDB",
    )
    parser.add_argument(
        "sources", metavar="SOURCE", nargs="*", default=[], help="the stores to merge; they are only read"
    )
    flags.add_store(parser)


def run(args: argparse.Namespace) -> int:
    from tilewright.storage.store import Store

    if bool(args.sources) != (args.action == "merge"):
        raise InputError("merge, and only merge, takes the stores to copy from; --store names the one to work on")
    store = Store(args.store)
    if args.action == "merge":
        return _merge(store, [Store(source) for source in args.sources])
    store.directory.require_store()
    return {"check": _check, "compact": _compact, "views": _views}[args.action](store)


def _check(store: "Store") -> int:
    from tilewright.storage.maintenance import find_problems
    from tilewright.storage.wording import count

    problems = find_problems(store)
    for problem in problems:
        print(problem)
    for path in sorted(store.path.glob("*/*.tmp")):
        print(f"{path} is unfinished and ignored; remove it if nothing is writing to the store")
    print(f"{store.path}: {count(len(problems), 'problem') if problems else 'ok'}")
    return 1 if problems else 0


def _compact(store: "Store") -> int:
    from tilewright.storage.maintenance import compact
    from tilewright.storage.wording import count

    done = compact(store)
    print(f"joined {count(done.removed, 'file')} into {done.written}" if done.removed else "nothing to compact")
    return 0


def _merge(store: "Store", sources: list["Store"]) -> int:
    from tilewright.storage.merging import merge
    from tilewright.storage.wording import count

    for source in sources:
        source.directory.require_store()
    for source in sources:
        merged = merge(store, source)
        added = ", ".join(f"{table} {rows:,}" for table, rows in merged.added.items())
        print(f"{source.path}: {f'new rows in {added}' if added else 'nothing new'}", *merged.notes, sep="\n")
    if skipped := sum(len(source.directory.skipped) for source in sources):
        say(f"the merge is incomplete: {store.path} lacks the rows of {count(skipped, 'file')} that could not be read")
    return 1 if skipped else 0


def _views(store: "Store") -> int:
    from tilewright.storage.database import view_script

    print(view_script(store.directory), end="")
    return 0
