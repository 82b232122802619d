"""The command line. Each command is a module with `add_arguments(parser)` and `run(args) -> int`.

Only the chosen command's module is imported, and it leaves its heavy imports to `run`, so help comes at once.
"""

import argparse
import difflib
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from tilewright import __version__
from tilewright.cli.failures import reported
from tilewright.cli.flags import complete

# Command: (module, summary), in the order of the help text.
COMMANDS = {
    "tune": ("tune", "search for the fastest kernel of each workload"),
    "best": ("best", "list the stored winners"),
    "sql": ("sql", "query the store"),
    "show": ("show", "print or draw a workload's schedule and code"),
    "explain": ("explain", "say where a kernel's time goes, what bounds it and what to try"),
    "diff": ("diff", "compare two runs' winners by their decisions, their loops and a race"),
    "bench": ("bench", "race kernels against the installed libraries"),
    "report": ("report", "write the store's report as one HTML page"),
    "export": ("export", "write kernels as a standalone C library"),
    "import": ("import_logs", "read other tuners' logs into the store"),
    "serve": ("serve", "tune a suite every night, with the Prefect UI"),
    "check": ("check", "re-time a suite's winners and fail on a regression"),
    "worker": ("worker", "offer this machine as a remote timing device"),
    "store": ("store", "check, compact or merge stores"),
    "cache": ("cache", "describe or empty the cache of machine code"),
    "doctor": ("doctor", "report the target, what is missing and what makes timings noisy"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def build_parser(command: str | None = None) -> argparse.ArgumentParser:
    """The parser of one command, or else the top one, which only lists them."""
    if command is not None:
        module_name, summary = COMMANDS[command]
        module = import_module(f"tilewright.cli.{module_name}")
        parser = _Parser(prog=f"tilewright {command}", description=f"{summary[0].upper()}{summary[1:]}.")
        module.add_arguments(parser)
        parser.set_defaults(run_command=module.run)
        return parser
    parser = _Parser(
        prog="tilewright",
        usage="%(prog)s [--help] [--version] COMMAND ...",
        description="An auto-tuner for tensor kernels.\n\ncommands:\n"
        + "\n".join(f"  {name:<8}{summary}" for name, (_, summary) in COMMANDS.items()),
        epilog="example:\n  tilewright tune matmul:m=512,n=512,k=512 --trials 200\n\n"
        "exit status: 0 done, 1 failed, 2 bad input, 130 interrupted",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"tilewright {__version__}")
    return parser


def _dispatch(words: Sequence[str]) -> int:
    if words and words[0] in COMMANDS:
        args = build_parser(words[0]).parse_args(words[1:])
        complete(args)
        return int(args.run_command(args))
    parser = build_parser()
    if words and not words[0].startswith("-"):
        close = difflib.get_close_matches(words[0].lower(), COMMANDS, n=1)
        parser.error(f"unknown command {words[0]!r}" + "".join(f"; did you mean {name!r}?" for name in close))
    parser.parse_args(words)
    parser.print_help(sys.stderr)
    return 2


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # "µs" must not fail a finished run in an ASCII locale
    try:
        status = reported(lambda: _dispatch(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except BrokenPipeError:  # `| head` has seen enough; keep the interpreter's last flush quiet too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    return status
