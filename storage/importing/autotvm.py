"""AutoTVM records, formats 0.1 and 0.2."""

from typing import Any

from tilewright.storage.importing.equivalents import named_spec
from tilewright.storage.importing.fields import make_record, to_json
from tilewright.storage.records import Imported


def parse_autotvm(value: dict[str, Any], place: tuple[str, int]) -> Imported:
    match value:
        case {"input": [str(target), str(name), list(given), *_], "config": {"entity": list(knobs)}, "result": result}:
            version, arguments = "0.2", to_json(given)
            workload = named_spec(name, arguments)
        case {"i": [str(target), str(name), list(given), _, described, {"e": list(knobs)}], "r": result}:
            version, arguments = "0.1", to_json(given)
            workload = _old_spec(described) if described else named_spec(name, arguments)
        case _:
            raise ValueError("it lacks the input, config or result of an AutoTVM record")
    try:
        config = {str(knob): setting for knob, _, setting in knobs}
    except (TypeError, ValueError):
        raise ValueError("its knobs are not all [name, kind, value]") from None
    return make_record(
        "autotvm",
        version,
        place,
        name=name,
        arguments=arguments,
        workload=workload,
        target=target,
        config=config,
        result=result,
    )


def _old_spec(described: Any) -> str | None:
    """Format 0.1 orders a template's arguments in its own way, but describes the operator in the usual one."""
    match described:
        case [str(operator), *arguments]:
            return named_spec(operator, to_json([_as_tensor(argument) for argument in arguments]))
    return None


def _as_tensor(argument: Any) -> Any:
    match argument:
        case [*shape, str(dtype)]:
            return ["TENSOR", shape, dtype]
    return argument
