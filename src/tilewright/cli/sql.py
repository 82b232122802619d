"""`tilewright sql`: a read-only query over the store's views."""

import argparse
import sys

from tilewright.cli import flags
from tilewright.cli.failures import say
from tilewright.cli.output import print_result
from tilewright.kernels.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("query", metavar="QUERY", help="DuckDB SQL, or - to read it from stdin; try 'DESCRIBE trials'")
    parser.add_argument("unquoted", nargs="*", default=[], help=argparse.SUPPRESS)
    flags.add_format(parser, "table (the default) shortens long cells")
    flags.add_store(parser)


def run(args: argparse.Namespace) -> int:
    from tilewright.storage.store import Store

    if args.unquoted:  # joining the words is no cure, since the shell has expanded any *
        raise InputError('put the query in quotes, as in tilewright sql "SELECT * FROM best"')
    store = Store(args.store)
    print_result(store.sql(sys.stdin.read() if args.query == "-" else args.query), args.format)
    if not store.path.exists():
        say(f"warning: there is no store at {store.path} yet")
    return 0
