"""The three views, with TVM's names and arguments."""

import os
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import TypeAlias

from tilewright.kernels.errors import InputError
from tilewright.kernels.schedule.schedule import Schedule
from tilewright.kernels.viz.dataflow import dataflow_dot
from tilewright.kernels.viz.itervars import itervars_dot
from tilewright.kernels.viz.render import render
from tilewright.kernels.viz.tree import tree_dot

_Path: TypeAlias = str | os.PathLike[str]


def viz_dataflow_graph(
    sch: Schedule, show_svg: bool = False, dot_file_path: _Path = "", output_dot_string: bool = False
) -> str | None:
    """Which stage reads which tensor. Shows it in a notebook, writes its DOT text, or returns that, as asked."""
    return _deliver(dataflow_dot, sch, show_svg, dot_file_path, output_dot_string)


def viz_itervar_relationship_graph(
    sch: Schedule, show_svg: bool = False, dot_file_path: _Path = "", output_dot_string: bool = False
) -> str | None:
    """How splits and fuses made each stage's loops. The arguments are those of `viz_dataflow_graph`."""
    return _deliver(itervars_dot, sch, show_svg, dot_file_path, output_dot_string)


def viz_schedule_tree(
    sch: Schedule, show_svg: bool = False, dot_file_path: _Path = "", output_dot_string: bool = False
) -> str | None:
    """Each stage's loops, and where it is computed. The arguments are those of `viz_dataflow_graph`."""
    return _deliver(tree_dot, sch, show_svg, dot_file_path, output_dot_string)


def _deliver(draw: Callable[[Schedule], str], sch: Schedule, show: bool, path: _Path, as_text: bool) -> str | None:
    if not isinstance(sch, Schedule):
        raise InputError(f"a view draws a Schedule, not {type(sch).__name__}: pass tw.Schedule(workload)")
    dot = draw(sch)
    if path:
        Path(path).write_text(dot, encoding="utf-8")
    if show:
        _display(dot)
    return dot if as_text else None


def _display(dot: str) -> None:
    try:
        notebook = import_module("IPython.display")
    except ImportError:
        raise InputError("show_svg needs IPython, as in a notebook: elsewhere, pass dot_file_path") from None
    notebook.display(notebook.SVG(render(dot, "svg")))
