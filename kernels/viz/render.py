"""From DOT to a picture. Only this needs Graphviz."""

import shutil
import subprocess

from tilewright.kernels.errors import InputError

FORMATS = ("svg", "png", "pdf")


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
