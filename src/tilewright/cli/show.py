"""`tilewright show`: a workload's winner or any stored program, as text, code or a picture."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tilewright.cli import flags
from tilewright.cli.failures import say
from tilewright.kernels.errors import InputError

if TYPE_CHECKING:
    from tilewright.kernels.schedule.schedule import Schedule
    from tilewright.kernels.target import Target

_GRAPHS = ("dataflow", "itervars", "tree")
_PICTURES = (".svg", ".png", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_workloads(parser)
    forms = ("trace", "loops", "llvm", "asm", "ptx", *_GRAPHS)
    parser.add_argument("--as", dest="form", choices=forms, type=str.lower, default="loops", help="default: loops")
    parser.add_argument(
        "-o", "--output", metavar="FILE", type=Path, help="for a graph, .dot, .svg, .png or .pdf; default: print it"
    )
    flags.add_program(parser, "show this run's winner")
    flags.add_winner(parser)
    flags.add_sizes(parser)


def run(args: argparse.Namespace) -> int:
    from tilewright.kernels.viz.dot import render

    suffix = args.output.suffix.lower() if args.output else ".dot"
    _check_form(args.form, suffix)
    text = _text(args.form, *_schedule(args)).rstrip("\n") + "\n"
    if args.output is None:
        print(text, end="")
    else:
        content = render(text, suffix[1:]) if suffix in _PICTURES else text.encode()
        args.output.parent.mkdir(parents=True, exist_ok=True)
        args.output.write_bytes(content)
    return 0


def _check_form(form: str, suffix: str) -> None:
    if form in _GRAPHS and suffix not in (".dot", ".gv", *_PICTURES):
        raise InputError("the name of the output picks its format: end it with .dot, .svg, .png or .pdf")
    if form not in _GRAPHS and suffix in _PICTURES:
        raise InputError(f"--as {form} is text: for a {suffix} picture, use --as dataflow, itervars or tree")


def _schedule(args: argparse.Namespace) -> "tuple[Schedule, Target]":
    from tilewright.cli.winners import choose, job_of, program
    from tilewright.kernels.backends import backend_of
    from tilewright.storage.replay import replay
    from tilewright.storage.store import Store

    job = job_of(args)
    if args.form == "ptx":
        job = replace(job, target=job.target or "cuda")
        if backend_of(job.target).native != "cuda":
            raise InputError(f"PTX is a GPU's code, and the target is {job.target}: use --as asm, or --target cuda")
    if args.run:
        store = Store(args.store)
        stored = program(store, job, args.run, args.trial)
        return replay(store, stored, job.workload), store.targets()[stored.task.target]
    chosen = choose(job, args)
    if chosen.champion is None:
        say(f"warning: {chosen.note}")
    return chosen.schedule, chosen.target


def _text(form: str, sch: "Schedule", target: "Target") -> str:
    from tilewright.kernels.backends.compile import emit_assembly, emit_llvm
    from tilewright.kernels.viz.views import dataflow_dot, itervars_dot, tree_dot

    if form in ("llvm", "asm", "ptx"):
        return emit_llvm(sch, target) if form == "llvm" else emit_assembly(sch, target)
    if form in _GRAPHS:
        return {"dataflow": dataflow_dot, "itervars": itervars_dot, "tree": tree_dot}[form](sch)
    return str(sch.trace if form == "trace" else sch)
