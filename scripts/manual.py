"""MkDocs hooks for the manual's site: see mkdocs.yml.

The site has the repository's layout, so that one relative link serves both. Its reference is generated: the commands'
from their `--help`, and Python's from the docstrings of what tests/interface.txt records as public.
"""

import argparse
import re
from collections import defaultdict
from functools import partial
from pathlib import Path

from mkdocs.structure.files import File, Files

from tilewright import _SUBMODULES
from tilewright.cli import COMMANDS, build_parser

ROOT = Path(__file__).resolve().parents[1]
SOURCES = ("*.md", "LICENSE", "docs/**/*", "deploy/**/[!.]*", "examples/*.md", "examples/**/*.py")  # never deploy/.env
PUBLIC_NAME = re.compile(rf"^(tilewright(?:\.(?:{'|'.join(_SUBMODULES)})\b)?)\.(\w+)(?:\.([a-zA-Z]\w*))?", re.MULTILINE)
DIRECTIVE = "\n::: {0}.{1}\n    options:\n      members: {2}\n      inherited_members: {2}\n"


def reference_pages():
    """{module: its page, with a directive for mkdocstrings for each public name}."""
    modules = defaultdict(lambda: defaultdict(list))
    for module, name, member in PUBLIC_NAME.findall((ROOT / "tests" / "interface.txt").read_text()):
        modules[module][name] += [member] if member else []
    return {
        module: f"# {module}\n"
        + "".join(DIRECTIVE.format(module, name, members or False) for name, members in names.items())
        for module, names in modules.items()
    }


def help_of(command):
    parser = build_parser(command)
    parser.formatter_class = partial(argparse.HelpFormatter, width=78)  # whatever the terminal's
    return f"\n## {command}\n\n```text\n{parser.format_help()}```\n"


def on_files(files, config):
    sources = [path for pattern in SOURCES for path in sorted(ROOT.glob(pattern)) if path.is_file()]
    return Files(
        [
            *(file for file in files if file.src_dir != config.docs_dir),  # the theme's
            *(File(str(path.relative_to(ROOT)), str(ROOT), config.site_dir, False) for path in sources),
            *(File.generated(config, f"docs/api/{name}.md", content=page) for name, page in reference_pages().items()),
        ]
    )


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri == "docs/cli.md":
        return markdown + "".join(map(help_of, COMMANDS))
    if page.file.src_uri == "docs/api.md":
        return re.sub(r"^## (`(.*)`)$", r"## [\1](api/\2.md)", markdown, flags=re.MULTILINE)
    return markdown
