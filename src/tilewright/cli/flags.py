"""The arguments that several commands share."""

import argparse
from collections.abc import Callable

WORKLOAD_HELP = "a spec (matmul:m=512,n=512,k=512), file.py:name, module:name, a suite (.toml, .csv) or a model (.onnx)"


def at_least(minimum: int) -> Callable[[str], int]:
    """An argparse `type` for whole numbers from `minimum` up."""

    def parse(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"expected a whole number of at least {minimum}, got {text!r}")
        return int(text)

    return parse


def add_workloads(parser: argparse.ArgumentParser, nargs: str = "+") -> None:
    """Adds `args.workloads`, for `tilewright.tasks.suite.resolve`."""
    parser.add_argument("workloads", metavar="WORKLOAD", nargs=nargs, help=WORKLOAD_HELP)
    parser.add_argument(
        "--shape",
        metavar="NAME=N",
        action="append",
        help="fixes a model's dynamic dimension (batch=1) or an input's shape (image=1x3x224x224)",
    )


def add_store(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--store", metavar="DIR", help="default: $TILEWRIGHT_STORE, else your data directory")


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", metavar="N", type=at_least(1), help="default: the cores that this process may use")


def add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", metavar="T", help="native (the default), a CPU such as znver3, cuda or cuda:sm_90")


def add_rewrites(parser: argparse.ArgumentParser) -> None:
    """For commands that use a stored winner."""
    text = "use only a winner of tuning without algebra that rounds differently, such as Winograd's convolution"
    parser.add_argument("--no-rewrites", dest="rewrites", action="store_false", help=text)


def add_scheduler(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--scheduler", metavar="ADDRESS", help="the Dask scheduler; default: $TILEWRIGHT_SCHEDULER")


def rewrites_allowed(args: argparse.Namespace) -> bool:
    """Unless the flag, or a TOML suite among the workloads, switches them off."""
    from tilewright.tasks.suite.resolve import suite_settings

    return bool(args.rewrites and suite_settings(args.workloads).get("rewrites", True))


def use_shapes(args: argparse.Namespace) -> None:
    """Writes `--shape` into the models' words, which are all that a flow or a retry gets."""
    if getattr(args, "shape", None):
        from tilewright.tasks.suite.models import parse_shapes, with_shapes

        args.workloads = with_shapes(args.workloads, parse_shapes(",".join(args.shape)))


def use_suite_store(args: argparse.Namespace) -> None:
    """Without `--store`, every command takes the store that a TOML suite among its workloads names."""
    words = getattr(args, "workloads", None) or []
    if words and getattr(args, "store", "") is None:
        from tilewright.tasks.suite.resolve import suite_settings

        args.store = suite_settings([words] if isinstance(words, str) else words).get("store")
