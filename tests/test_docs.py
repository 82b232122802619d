"""The manual stays true: its examples run, its commands parse, and its links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from tests.flows.processes import HURRIED, THRIFT
from tilewright.cli import build_parser

ROOT = Path(__file__).parent.parent
PAGES = [page for folder in (".", "docs", "deploy", "examples") for page in sorted((ROOT / folder).glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def script_of(page):
    """The page's ```python blocks, each on the lines where it stands, so that tracebacks give the page's lines."""
    text, lines = page.read_text(), []
    for block in FENCE.finditer(text):
        if block[1] == "python":
            lines += [""] * (text.count("\n", 0, block.start(2)) - len(lines)) + block[2].splitlines()
    return "\n".join(lines)


def commands_of(page):
    """The words of each `tilewright` command in the page's ```sh blocks, up to a redirection or a comment."""
    shell = "".join(block[2] for block in FENCE.finditer(page.read_text()) if block[1] == "sh")
    lines = re.findall(r'^tilewright ((?:"[^"]*"|[^"<>&#\n])*)', shell, re.MULTILINE)
    return list(map(shlex.split, lines))


def prose_of(page):
    return FENCE.sub("", page.read_text())


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)$", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def named(pages):
    return [pytest.param(page, id=str(page.relative_to(ROOT))) for page in pages]


@pytest.mark.parametrize("page", named(filter(script_of, PAGES)))
def test_the_examples_run(page, tmp_path):
    script = tmp_path / f"{page.stem}_page.py"
    source = script_of(page)
    prelude = THRIFT + (HURRIED if "tune(" in source else "")
    script.write_text(f"exec({prelude!r}, {{}}){source}")  # on the first line, which no block can have
    environment = {name: value for name, value in os.environ.items() if name != "PREFECT_API_URL"}
    environment["PREFECT_HOME"] = str(tmp_path / "prefect")

    run = subprocess.run([sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("page", named(filter(commands_of, PAGES)))
def test_the_commands_parse(page):
    for command, *words in commands_of(page):
        assert build_parser(command).parse_known_args(words)[1] == []


@pytest.mark.parametrize("page", named(PAGES))
def test_relative_links_resolve(page):
    links = map(urlsplit, re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose_of(page))))
    broken = []
    for link in (link for link in links if not link.scheme):
        target = page.parent / unquote(link.path) if link.path else page
        if not target.exists() or (
            link.fragment and target.suffix == ".md" and link.fragment not in anchors_of(target)
        ):
            broken.append(link.geturl())

    assert broken == []
