"""The public interface, line by line, against its record in interface.txt."""

import argparse
import enum
import inspect
import re
from importlib import import_module
from pathlib import Path

import tilewright as tw
from tilewright.cli import COMMANDS, build_parser

RECORD = Path(__file__).with_name("interface.txt")
MODULES = ["tilewright", *(f"tilewright.{name}" for name in tw._SUBMODULES)]
FLOWS = ("nightly", "tune")
SPECIAL = {"__call__", "__contains__", "__enter__", "__getitem__", "__init__", "__iter__", "__len__"}

# Of members and views, those are public that the manual names in its code.
MANUAL = "".join(page.read_text() for page in (RECORD.parents[1] / "docs").glob("*.md") if page.stem != "architecture")
DOCUMENTED = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`\n]+`", MANUAL, re.DOTALL))))


def signature_of(function):
    """Without annotations, or defaults that are objects, since their text varies between runs and Pythons."""

    def plain(parameter):
        literal = parameter.default is parameter.empty or isinstance(
            parameter.default, int | float | str | tuple | None
        )
        return parameter.replace(annotation=parameter.empty, default=parameter.default if literal else ...)

    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature(list(map(plain, parameters)))).replace("=Ellipsis", "=...")


def members_of(path, kind, exported):
    """What a class inherits from an exported one stands under that one."""
    if issubclass(kind, enum.Enum):
        yield from (f"{path}.{member.name} = {member.value!r}" for member in kind)
        return
    bases = [base for base in kind.__mro__[1:] if base in exported or issubclass(base, Exception)]
    yield from [path, *(f"{path} is a {base.__name__}" for base in bases)]
    members = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("tilewright.") and not any(issubclass(other, base) for other in bases):
            members |= dict.fromkeys(inspect.get_annotations(base)) | vars(base)
    for name, value in sorted(members.items()):
        if name in SPECIAL or (not name.startswith("_") and name in DOCUMENTED):
            function = getattr(value, "__func__", value)
            yield f"{path}.{name}{signature_of(function) if inspect.isfunction(function) else ''}"


def python_names():
    modules = map(import_module, MODULES)
    exported = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    for path, value in sorted(exported.items()):
        if inspect.isclass(value):
            yield from members_of(path, value, exported.values())
        else:
            yield path + (signature_of(value) if callable(value) else "")
    for name in FLOWS:
        flow = getattr(import_module(f"tilewright.flows.{name}"), name)
        yield f"flow {flow.name}{signature_of(flow.fn)}"


def arguments_of(command, parser):
    yield command
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield from arguments_of(f"{command} {name}", inner)
        elif action.dest != "help" and action.help != argparse.SUPPRESS:
            for spelling in action.option_strings or [action.dest.upper()]:
                takes = ["VALUE" if action.option_strings and action.nargs != 0 else ""]
                yield from (f"{command} {spelling} {value}".strip() for value in action.choices or takes)


def command_line():
    for command in COMMANDS:
        yield from sorted(arguments_of(f"$ tilewright {command}", build_parser(command)))


def sql_columns(store):
    for view in sorted(DOCUMENTED.intersection(store.sql("SHOW TABLES")["name"].to_pylist())):
        for column in store.sql(f"DESCRIBE {view}").to_pylist():
            yield f"view {view}.{column['column_name']} {column['column_type']}"


def test_the_public_interface_is_as_recorded(tmp_path, pytestconfig):
    lines = [*python_names(), *command_line(), *sql_columns(tw.Store(tmp_path))]
    if pytestconfig.option.refresh_interface:
        RECORD.write_text("".join(f"{line}\n" for line in lines))
    recorded = RECORD.read_text().splitlines()

    changes = [f"- {line}" for line in recorded if line not in lines]
    changes += [f"+ {line}" for line in lines if line not in recorded]
    assert not changes, "\n".join([*changes, "If users' code keeps working, record this with --refresh-interface."])
