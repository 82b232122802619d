"""`tilewright sql`: a read-only query over the store's views."""

import argparse
import sys

from tilewright.cli import flags
from tilewright.cli.failures import say
from tilewright.cli.output import FORMATS, print_result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("query", metavar="QUERY", help="DuckDB SQL, or - to read it from stdin; try 'DESCRIBE trials'")
    parser.add_argument("--format", choices=FORMATS, default="table", help="table (the default) shortens long cells")
    flags.add_store(parser)


def run(args: argparse.Namespace) -> int:
    from tilewright.storage.store import Store

    store = Store(args.store)
    print_result(store.sql(sys.stdin.read() if args.query == "-" else args.query), args.format)
    if not store.path.exists():
        say(f"warning: there is no store at {store.path} yet")
    return 0
