"""The public interface, line by line, against its record in interface.txt. docs/api.md says what is public."""

import argparse
import enum
import inspect
import re
from importlib import import_module
from pathlib import Path

import tilewright as tw
from tilewright.cli import COMMANDS, build_parser
from tilewright.tasks.suite.schema import SuiteRow, SuiteSettings

RECORD = Path(__file__).with_name("interface.txt")
MODULES = ["tilewright", *(f"tilewright.{name}" for name in tw._SUBMODULES)]
FLOWS = ("nightly", "tune")
SPECIAL = ("__call__", "__enter__", "__getitem__", "__iter__", "__len__", "__setitem__")
REFERENCE = (RECORD.parents[1] / "docs" / "api.md").read_text()
MANUAL = "".join(page.read_text() for page in (RECORD.parents[1] / "docs").glob("*.md"))


def signature_of(function, members=None):
    """Without annotations, or defaults that are objects, since their text varies between runs and Pythons.

    Of a class's keyword-only arguments, only those count that are among its `members` or that the manual passes.
    """

    def is_shown(parameter):
        hidden = members is not None and parameter.kind == parameter.KEYWORD_ONLY and parameter.name not in members
        return not hidden or re.search(rf"\b{parameter.name}=", MANUAL)

    def plain(parameter):
        default = parameter.default
        literal = default is parameter.empty or isinstance(default, int | float | str | tuple | None)
        return parameter.replace(annotation=parameter.empty, default=default if literal else ...)

    parameters = filter(is_shown, inspect.signature(function).parameters.values())
    return str(inspect.Signature(list(map(plain, parameters)))).replace("=Ellipsis", "=...")


def listed_in(module):
    """{name: (whether users call it, its class's public members)}, from the module's list in the manual."""
    section = REFERENCE.split(f"\n## `{module}`\n")[1].split("\n#")[0]
    return {
        name: (bool(call), re.findall(r"\w+", members))
        for names, members in re.findall(r"^- ([^:\n]*):?(.*)", section, re.MULTILINE)
        for name, call in re.findall(r"`(\w+)(\(\))?`", names)
    }


def our_bases(kind):
    return [base for base in kind.__mro__ if base.__module__.startswith("tilewright.")]


def has_attribute(kind, name):
    """Also one that only instances have."""
    ours = our_bases(kind)
    declared = hasattr(kind, name) or any(name in inspect.get_annotations(base) for base in ours)
    return declared or any(re.search(rf"\bself\.{name}\b", inspect.getsource(base)) for base in ours)


def class_lines(path, kind, called, members, exported):
    if issubclass(kind, enum.Enum):
        yield from (f"{path}.{member.name} = {member.value!r}" for member in kind)
        return
    yield path + (signature_of(kind, members) if called else "")
    yield from (f"{path} is a {base.__name__}" for base in kind.__mro__[1:-1] if base in exported or is_error(base))
    special = [name for name in SPECIAL if any(name in vars(base) for base in our_bases(kind))]
    for name in sorted(members + special):
        assert has_attribute(kind, name), f"the manual lists {path}.{name}, which does not exist"
        member = getattr(kind, name, None)
        yield f"{path}.{name}{signature_of(member) if inspect.isfunction(member) or inspect.ismethod(member) else ''}"


def is_error(kind):
    return issubclass(kind, Exception) and kind is not Exception


def python_names():
    modules = list(map(import_module, MODULES))
    exported = [getattr(module, name) for module in modules for name in module.__all__]
    for module in modules:
        listed = listed_in(module.__name__)
        assert set(listed) == set(module.__all__), "the manual must list exactly the names that are exported"
        for name, (called, members) in sorted(listed.items()):
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            if inspect.isclass(value):
                yield from class_lines(path, value, called, members, exported)
            else:
                yield path + (signature_of(value) if called else "")
    for name in FLOWS:
        flow = getattr(import_module(f"tilewright.flows.{name}"), name)
        yield f"flow {flow.name}{signature_of(flow.fn)}"


def arguments_of(command, parser):
    yield command
    for action in parser._actions:
        if action.dest != "help" and action.help != argparse.SUPPRESS:
            for spelling in action.option_strings or [action.dest.upper()]:
                takes = ["VALUE" if action.option_strings and action.nargs != 0 else ""]
                yield from (f"{command} {spelling} {value}".strip() for value in action.choices or takes)


def suite_keys():
    for place, model in (("suite", SuiteSettings), ("suite workload", SuiteRow)):
        yield from (f"{place} key {key}" for key in sorted(model.model_fields))


def command_line():
    for command in COMMANDS:
        yield from sorted(arguments_of(f"$ tilewright {command}", build_parser(command)))


def sql_columns(store):
    for view in sorted(name for name in store.sql("SHOW TABLES")["name"].to_pylist() if not name.startswith("stored_")):
        for column in store.sql(f"DESCRIBE {view}").to_pylist():
            yield f"view {view}.{column['column_name']} {column['column_type']}"


def test_the_public_interface_is_as_recorded(tmp_path, pytestconfig):
    lines = [*python_names(), *command_line(), *suite_keys(), *sql_columns(tw.Store(tmp_path))]
    if pytestconfig.option.refresh_interface:
        RECORD.write_text("".join(f"{line}\n" for line in lines))
    recorded = RECORD.read_text().splitlines()

    changes = [f"- {line}" for line in recorded if line not in lines]
    changes += [f"+ {line}" for line in lines if line not in recorded]
    assert not changes, "\n".join([*changes, "If users' code keeps working, record this with --refresh-interface."])
