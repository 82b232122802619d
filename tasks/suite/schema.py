"""What a suite may say, and the one-line messages for what it may not."""

import difflib
import re
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_extra_types.timezone_name import TimeZoneName, timezone_name_settings

from tilewright.kernels.errors import InputError
from tilewright.tasks.durations import parse_duration

DEFAULT_TOLERANCE = 0.1  # the slowdown, as a share of the stored time, that is not yet a regression


def _listed(value: object) -> object:
    """A list may be written as its one element, or as text such as `1 2 4` or `W, bias`."""
    if isinstance(value, str):
        return re.findall(r"[^\s,;|]+", value)
    return value if isinstance(value, list) else [value]


def _urls(value: object) -> object:
    urls = value if isinstance(value, list) else [value]
    if not all(isinstance(url, str) for url in urls):
        raise ValueError("expected a list of URLs")  # pydantic's own message would show them, secrets and all
    return urls


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _cron(text: str) -> str:
    if len(text.split()) != 5:
        raise ValueError(f'{text!r} needs five fields, minute hour day month weekday, as in "30 2 * * *"')
    return " ".join(text.split())  # `serve` asks Prefect, which runs the schedule, whether it can


@timezone_name_settings(strict=False)
class _TimeZone(TimeZoneName):
    """In any letter case."""


def _suite_name(name: str) -> str:
    if not name or re.search(r"[/%&<>]", name):
        raise ValueError("a suite's name cannot be empty or hold / % & < >")
    return name


def _path(text: str) -> str:
    if control := re.search(r"[\0-\x1f]", text):
        raise ValueError(f"{text!r} holds {control[0]!r}; write a Windows path in 'single quotes'")
    return text


PathText = Annotated[str, AfterValidator(_path)]
Count = Annotated[int, BeforeValidator(_not_boolean), Field(ge=0)]
Seconds = Annotated[float, BeforeValidator(parse_duration)]
Threads = Annotated[list[Annotated[Count, Field(ge=1, le=4096)]], BeforeValidator(_listed), Field(min_length=1)]


class _Keys(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True, allow_inf_nan=False)


class Placement(_Keys):
    """Where and how a kernel runs. A row inherits these from the row that includes its file, or from the suite."""

    threads: Threads | None = None
    target: str | None = None
    device: str | None = None
    cold: bool | None = None


class SuiteRow(Placement):
    """One `[[workloads]]` table, or one line of a CSV."""

    spec: Annotated[str, Field(pattern=r"^[^\x00]*$")]
    name: str | None = None
    trials: Count | None = None
    space: str | None = None
    weight: Annotated[float, BeforeValidator(_not_boolean), Field(gt=0)] = 1.0
    constants: Annotated[list[str], BeforeValidator(_listed)] = []


class SuiteSettings(Placement):
    """The keys at the top of a TOML suite. Paths are relative to the file."""

    name: Annotated[str, AfterValidator(_suite_name)]
    cron: Annotated[str, AfterValidator(_cron)] = "0 2 * * *"
    timezone: Annotated[_TimeZone, AfterValidator(str)] = _TimeZone("UTC")
    time: Seconds = 3600.0
    trials: Count | None = None
    strategy: str = "auto"
    rewrites: bool = False
    usage: bool = False
    run_timeout: Seconds | None = None
    build_timeout: Seconds | None = None
    tolerance: Annotated[float, Field(gt=0, lt=1)] = DEFAULT_TOLERANCE
    store: PathText | None = None
    report: PathText | None = None
    scheduler: str | None = None
    insecure: bool = False
    notify: Annotated[list[str], BeforeValidator(_urls), Field(repr=False)] = []

    def for_tuning(self) -> dict[str, Any]:
        """The fields of `TuneSettings` that the file sets. Those of `Placement` have gone into its jobs."""
        own = {"name", "cron", "timezone", "report", "tolerance", "notify"}
        return self.model_dump(exclude_unset=True, exclude={*own, *Placement.model_fields})


K = TypeVar("K", bound=_Keys)


def validated(model: type[K], values: Mapping[str, Any]) -> K:
    """Checks `values`, whose keys may have any letter case."""
    lowered = {key.strip().lower(): value for key, value in values.items()}
    if len(lowered) < len(values):
        raise InputError(f"a key is given twice, in different letter case, among {', '.join(values)}")
    try:
        return model.model_validate(lowered)
    except ValidationError as errors:
        # A misspelt key also leaves a required one missing; the misspelling is the cause.
        error = min(errors.errors(), key=lambda error: error["type"] != "extra_forbidden")
    key = str(error["loc"][0])
    match error["type"]:
        case "extra_forbidden":
            close = difflib.get_close_matches(key, model.model_fields, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the keys here are {', '.join(model.model_fields)}"
            raise InputError(f"unknown key {key!r}; {hint}")
        case "TimeZoneName":
            raise InputError(f"{key}: unknown time zone {error['input']!r}; write it like 'Europe/Berlin'")
        case "missing":
            raise InputError(f"the key {key!r} is missing")
        case "value_error":
            raise InputError(f"{key}: {error['ctx']['error']}")
        case _:
            raise InputError(f"{key}: {error['msg'].replace('Input should', 'should')}, not {error['input']!r}")
