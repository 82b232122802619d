"""`tilewright report`: the store as one self-contained HTML page."""

import argparse
from pathlib import Path

from tilewright.cli import flags
from tilewright.kernels.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, default="report.html", help="default: %(default)s")
    flags.add_store(parser)


def run(args: argparse.Namespace) -> int:
    from tilewright.storage.report.page import write_report
    from tilewright.storage.store import Store

    if args.output.is_dir():
        raise InputError(f"{args.output} is a folder; name a file, such as {args.output / 'report.html'}")
    write_report(Store(args.store), args.output)
    print(args.output)
    return 0
