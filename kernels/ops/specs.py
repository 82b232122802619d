"""Workload specs such as `matmul:m=512,n=512,k=512`: parsing them, naming them and building them."""

import difflib
import inspect
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from tilewright.kernels.errors import InputError
from tilewright.kernels.expr.dtypes import NUMBERS
from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.ops.catalog import ACTIVATIONS, OPERATORS

Value = int | float | str

MAX_SPEC_LENGTH = 1000
_WORDS = {"activation": tuple(ACTIVATIONS), "activations": ("float32", "int8"), "dtype": tuple(NUMBERS)}


@dataclass(frozen=True)
class Spec:
    """An operator of the catalogue with a checked value for each of its parameters. It prints in canonical form."""

    operator: str
    parameters: Mapping[str, Value]

    def __str__(self) -> str:
        defaults = parameters_of(self.operator)
        given = (f"{name}={value}" for name, value in self.parameters.items() if value != defaults[name])
        return f"{self.operator}:{','.join(given)}"

    def workload(self, name: str | None = None, constants: Sequence[int | str] = ()) -> Workload:
        try:
            inputs, output = OPERATORS[self.operator](**self.parameters)
            return Workload(inputs, [output], name or str(self), constants=constants)
        except InputError as error:
            raise type(error)(f"{self}: {error}") from None


def workload(spec: str, *, name: str | None = None, constants: Sequence[int | str] = ()) -> Workload:
    """The workload that `spec` describes. `constants` lists the inputs, by name or position, that are weights."""
    return parse_spec(spec).workload(name, constants)


def spec_of(workload: Workload) -> Spec | None:
    """The spec that `workload` is named after, provided that it really is that computation."""
    try:
        spec = parse_spec(workload.name)
        return spec if spec.workload(constants=workload.constants).key == workload.key else None
    except InputError:
        return None


@cache
def parameters_of(operator: str) -> Mapping[str, Value | None]:
    """The operator's parameters, in order, each with its default, or None where it is required."""
    parameters = inspect.signature(OPERATORS[operator]).parameters.values()
    return {each.name: None if each.default is each.empty else each.default for each in parameters}


def parse_spec(text: str) -> Spec:
    """Reads `operator:name=value,...`, in any letter case, with spaces around or in place of the commas."""
    if not isinstance(text, str):
        raise InputError(f"a workload spec is text such as 'matmul:m=64,n=64,k=64', not {type(text).__name__}")
    if len(text) > MAX_SPEC_LENGTH:
        raise InputError(f"a workload spec has at most {MAX_SPEC_LENGTH} characters; this one has {len(text)}")
    head, *settings = re.split(r"\s*:\s*|\s+(?=\w+\s*=)", text.strip(), maxsplit=1)
    operator = _known_operator(head)
    pairs = []
    for setting in re.findall(r"[^\s,;]+", re.sub(r"\s*=\s*", "=", "".join(settings))):
        name, equals, value = setting.partition("=")
        if not equals:
            raise InputError(f"{operator}: expected name=value, not {setting!r}; write {_usage(operator)}")
        pairs.append((name, value))
    return make_spec(operator, pairs)


def make_spec(operator: str, settings: Iterable[tuple[str, object]]) -> Spec:
    """Checks an operator's settings, given as pairs of a name and a number or its text, and fills in the defaults."""
    operator = _known_operator(operator)
    defaults = parameters_of(operator)
    given: dict[str, Value] = {}
    for typed, value in settings:
        name = typed.strip().lower()
        if name not in defaults:
            raise InputError(f"{operator} has no parameter {typed!r}; {_guess(name, defaults)}write {_usage(operator)}")
        if name in given:
            raise InputError(f"{operator}: {name} is given twice; keep one")
        given[name] = _value(operator, name, str(value).strip().lower())
    complete = {name: value for name, default in defaults.items() if (value := given.get(name, default)) is not None}
    if missing := [name for name in defaults if name not in complete]:
        raise InputError(f"{operator} needs {', '.join(missing)}; write {_usage(operator)}")
    return Spec(operator, complete)


def _known_operator(typed: str) -> str:
    name = re.sub(r"[-\s]+", "_", typed.strip().lower())
    if name not in OPERATORS:
        raise InputError(
            f"unknown operator {typed!r}; {_guess(name, OPERATORS)}the operators are {', '.join(OPERATORS)}"
        )
    return name


def _value(operator: str, name: str, text: str) -> Value:
    if name in _WORDS:
        if text in _WORDS[name]:
            return text
        wanted = f"one of {', '.join(_WORDS[name])}"
    elif name == "eps":
        if re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", text) and math.isfinite(float(text)):
            return float(text)
        wanted = "a number that is not negative, such as 1e-5"
    else:
        least = 0 if name == "pad" else 1
        whole = re.fullmatch(r"\+?(\d{1,18})(\.0*)?", text)  # spreadsheets save 64 as 64.0
        if whole and int(whole[1]) >= least:
            return int(whole[1])
        wanted = f"a whole number, {least} or more"
    raise InputError(f"{operator}: {name} must be {wanted}, not {text!r}")


def _guess(word: str, known: Iterable[str]) -> str:
    return "".join(f"did you mean {match!r}? " for match in difflib.get_close_matches(word, known, n=1))


def _usage(operator: str) -> str:
    parameters = parameters_of(operator).items()
    required = ",".join(f"{name}=N" for name, default in parameters if default is None)
    optional = "".join(f"[,{name}={default}]" for name, default in parameters if default is not None)
    return f"{operator}:{required}{optional}"
