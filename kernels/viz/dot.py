"""Writing and drawing DOT. Each statement takes one line, and whatever a user named stays text."""

import html
import re
import shutil
import subprocess
from collections.abc import Iterable

from tilewright.kernels.errors import InputError

_LINE_LENGTH = 30
_FONT = "Helvetica"
GREY = "#F2F2F2"
FORMATS = ("svg", "png", "pdf")


def digraph(name: str, direction: str, statements: Iterable[str]) -> str:
    packing = "array_i1" if direction == "BT" else "array_il1"  # aligning to the left goes astray when bottom-up
    defaults = [
        f'graph [rankdir={direction} fontname={_FONT} fontsize=13 nodesep=0.25 ranksep=0.4 color="#999999"]',
        f"graph [pack=12 packmode={packing}]",  # unconnected parts stand below each other, not in one long row
        f"node [fontname={_FONT} fontsize=11]",
        "edge [arrowsize=0.7]",
    ]
    return "\n".join([*_block(f'digraph "{name}"', [*defaults, *statements]), ""])


def cluster(name: str, label: str, statements: Iterable[str]) -> list[str]:
    return _block(f"subgraph cluster_{name}", [f"label=<{label}>", "style=rounded", *statements])


def table(node: str, rows: Iterable[str]) -> str:
    """A node drawn as a table. Each row is a run of cells."""
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return (
        f'{node} [shape=plain label=<<table border="0" cellborder="1" cellspacing="0" cellpadding="4">{body}</table>>]'
    )


def cell(markup: str, **attributes: str | int) -> str:
    listed = "".join(f' {name}="{value}"' for name, value in attributes.items())
    return f"<td{listed}>{markup}</td>"


def escaped(text: str) -> str:
    """For an HTML label. Graphviz expands backslash sequences even there, and refuses control characters."""
    visible = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    return html.escape(visible).replace("\\", "\\\\")


def wrapped(text: str) -> str:
    """Breaks after a space or before a bracket, and so never inside a name or a number."""
    lines = [""]
    for piece in re.split(r"(?<= )|(?<=\w)(?=\()", text):
        if lines[-1] and len(lines[-1] + piece.rstrip()) > _LINE_LENGTH:
            lines.append("")
        lines[-1] += piece
    return "<br/>".join(map(escaped, lines))


def _block(header: str, statements: Iterable[str]) -> list[str]:
    return [f"{header} {{", *(f"  {statement}" for statement in statements), "}"]


def render(dot: str, format: str = "svg") -> bytes:
    """The picture of a view's DOT text, as the contents of an SVG, PNG or PDF file."""
    if format not in FORMATS:
        raise InputError(f"cannot draw {format!r} pictures: use {', '.join(FORMATS)}")
    program = shutil.which("dot")
    if program is None:
        raise InputError("drawing needs Graphviz: install it (apt install graphviz), or ask for DOT text instead")
    drawn = subprocess.run([program, f"-T{format}"], input=dot.encode(), capture_output=True)
    if drawn.returncode:
        raise OSError(f"Graphviz failed: {' '.join(drawn.stderr.decode(errors='replace').split())[:300]}")
    return drawn.stdout
