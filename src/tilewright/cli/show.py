"""`tilewright show`: a workload's winning schedule, or else its default one, as text, code or a picture."""

import argparse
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
    flags.add_target(parser)
    flags.add_threads(parser)
    parser.add_argument("--cold", action="store_true", help="the winner of tuning with cold caches")
    flags.add_rewrites(parser)
    flags.add_store(parser)


def run(args: argparse.Namespace) -> int:
    from tilewright.kernels.viz.render import render

    suffix = args.output.suffix.lower() if args.output else ".dot"
    _check_form(args.form, suffix)
    text = _text(args.form, *_schedule(args)).rstrip("\n") + "\n"
    if args.output is None:
        print(text, end="")
    else:
        args.output.write_bytes(render(text, suffix[1:]) if suffix in _PICTURES else text.encode())
    return 0


def _check_form(form: str, suffix: str) -> None:
    if form in _GRAPHS and suffix not in (".dot", ".gv", *_PICTURES):
        raise InputError("the name of the output picks its format: end it with .dot, .svg, .png or .pdf")
    if form not in _GRAPHS and suffix in _PICTURES:
        raise InputError(f"--as {form} is text: for a {suffix} picture, use --as dataflow, itervars or tree")


def _schedule(args: argparse.Namespace) -> "tuple[Schedule, Target]":
    from tilewright.kernels.target import resolve_target
    from tilewright.storage.loading import choose_schedule
    from tilewright.tasks.suite.resolve import rejoined, resolve_entry

    word, *others = rejoined(args.workloads)
    if others:
        raise InputError(f"show takes one workload, not {1 + len(others)}")
    entry = resolve_entry(word)
    threads, target, cold = args.threads or entry.threads, args.target or entry.target, args.cold or bool(entry.cold)
    if args.form == "ptx" and not resolve_target(target := target or "cuda").is_gpu:
        raise InputError(f"PTX is a GPU's code, and the target is {target}: use --as asm, or --target cuda")
    rewrites = flags.rewrites_allowed(args)
    chosen = choose_schedule(entry.workload, threads, target, args.store, cold=cold, rewrites=rewrites)
    if chosen.champion is None:
        say(chosen.note)
    return chosen.schedule, chosen.target


def _text(form: str, sch: "Schedule", target: "Target") -> str:
    from tilewright.kernels.codegen.compile import emit_assembly, emit_llvm
    from tilewright.kernels.viz.dataflow import dataflow_dot
    from tilewright.kernels.viz.itervars import itervars_dot
    from tilewright.kernels.viz.tree import tree_dot

    if form in ("llvm", "asm", "ptx"):
        return emit_llvm(sch, target) if form == "llvm" else emit_assembly(sch, target)
    if form in _GRAPHS:
        return {"dataflow": dataflow_dot, "itervars": itervars_dot, "tree": tree_dot}[form](sch)
    return str(sch.trace if form == "trace" else sch)
