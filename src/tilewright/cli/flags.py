"""The arguments that several commands share."""

import argparse
from collections.abc import Callable

from tilewright.kernels.errors import InputError

WORKLOAD_HELP = "a spec (matmul:m=512,n=512,k=512), file.py:name, module:name, a suite (.toml, .csv) or a model (.onnx)"


def at_least(minimum: int) -> Callable[[str], int]:
    """An argparse `type` for whole numbers from `minimum` up."""

    def parse(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"expected a whole number of at least {minimum}, got {text!r}")
        return int(text)

    return parse


def add_workloads(parser: argparse.ArgumentParser, nargs: str | int = "+") -> None:
    """Adds `args.workloads`, for `tilewright.tasks.suite.resolve`."""
    parser.add_argument("workloads", metavar="WORKLOAD", nargs=nargs, help=WORKLOAD_HELP)
    parser.add_argument(
        "--shape",
        metavar="NAME=N",
        action="append",
        help="sizes of a dynamic dimension (batch=1, length=1..512, rows=16,64) or an input's shape (x=1x3x224x224)",
    )


def add_store(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--store", metavar="DIR", help="default: $TILEWRIGHT_STORE, else your data directory")


def add_format(parser: argparse.ArgumentParser, text: str) -> None:
    parser.add_argument("--format", choices=("table", "csv", "json"), type=str.lower, default="table", help=text)


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", metavar="N", type=at_least(1), help="default: the cores that this process may use")


def add_winner(parser: argparse.ArgumentParser) -> None:
    """Which of a workload's stored winners to use, for `tilewright.cli.winners`."""
    add_threads(parser)
    parser.add_argument("--target", metavar="T", help="native (the default), a CPU such as znver3, cuda or cuda:sm_90")
    parser.add_argument("--cold", action="store_true", help="the winner of tuning with cold caches")
    add_rewrites(parser)
    add_store(parser)


def add_rewrites(parser: argparse.ArgumentParser) -> None:
    text = "admit a winner with algebra that rounds differently, such as Winograd's convolution; off by default"
    parser.add_argument("--rewrites", action=argparse.BooleanOptionalAction, help=text)


def add_scheduler(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--scheduler", metavar="ADDRESS", help="the Dask scheduler; default: $TILEWRIGHT_SCHEDULER")


def add_sizes(parser: argparse.ArgumentParser) -> None:
    def parse(text: str) -> str:
        return ",".join(str(at_least(1)(size)) for size in text.split(","))

    parser.add_argument("--sizes", metavar="N,...", type=parse, help="of its symbolic extents, as `best` lists them")


def add_program(parser: argparse.ArgumentParser, text: str) -> None:
    parser.add_argument("--run", metavar="NAME", help=text)
    parser.add_argument("--trial", metavar="N", type=at_least(0), help="that run's trial of this number instead")


def add_device(parser: argparse.ArgumentParser) -> None:
    """Where to run stored programs, for `tilewright.cli.winners.race`."""
    parser.add_argument("--device", metavar="KEY", help="run them on this remote device")
    add_scheduler(parser)
    parser.add_argument("--insecure", action="store_true", help="allow a scheduler without TLS")


def complete(args: argparse.Namespace) -> None:
    """Applies what the workloads and the other arguments say about one another."""
    if getattr(args, "trial", None) is not None and not args.run:
        raise InputError("trials are numbered within a run: give --run NAME too")
    if not hasattr(args, "workloads") or not (args.workloads or args.shape):
        return
    from tilewright.tasks.suite.models import parse_shapes
    from tilewright.tasks.suite.ranges import with_shapes
    from tilewright.tasks.suite.resolve import suite_settings

    if args.shape:  # it goes into the models' words, which are all that a flow or a retry gets
        args.workloads = with_shapes(args.workloads, parse_shapes(",".join(args.shape)))
    suite = suite_settings(args.workloads)
    args.store = args.store or suite.get("store")
    if getattr(args, "rewrites", False) is None:
        args.rewrites = suite.get("rewrites")
