"""Tensors as the data of JSON. Each stage lists its nodes once, operands first, so shared nodes stay shared."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.kernels.expr.bounds import checked_tensor
from tilewright.kernels.expr.define import placeholder, reduce_axis
from tilewright.kernels.expr.dtypes import BOOL, DTYPES, INDEX, NUMBERS, dtype_name, is_float
from tilewright.kernels.expr.nodes import (
    BITWISE,
    COMBINER,
    COMPARISONS,
    MATH_FUNCTIONS,
    ROUNDINGS,
    SHIFTS,
    Binary,
    Bundle,
    Cast,
    Const,
    Expr,
    Form,
    LoopResult,
    LoopState,
    LoopUpdate,
    Monoid,
    Patch,
    Previous,
    Read,
    Scan,
    Scatter,
    Select,
    Tensor,
    TimeForm,
    Unary,
    Var,
    parts_of,
    result_type,
)
from tilewright.kernels.expr.normal import as_expr
from tilewright.kernels.expr.reductions import monoid_operands, position_monoid
from tilewright.kernels.expr.terms import extent_term
from tilewright.kernels.expr.walk import children, postorder
from tilewright.kernels.index.affine import OPERATIONS, ZERO, Affine, Atom, affine

_FLOATS = frozenset(filter(is_float, NUMBERS))
_OPERAND_TYPES = {
    **dict.fromkeys(("+", "-", "*", "**", "min", "max", "abs", *COMPARISONS), frozenset(NUMBERS)),
    **dict.fromkeys(("/", "sqrt", "atan2", "fmod", *ROUNDINGS, *MATH_FUNCTIONS), _FLOATS),
    **dict.fromkeys(("//", "%", *SHIFTS), frozenset(NUMBERS) - _FLOATS),
    **dict.fromkeys(("~", *BITWISE), frozenset(DTYPES) - _FLOATS),
    "within": frozenset({BOOL}),
    "checked": frozenset({INDEX}),
}
_POSITIONS = ("argmax", "argmin")
_PREFIX_ONLY = ("~", "within", "abs", "sqrt", *ROUNDINGS, *MATH_FUNCTIONS)


def describe_tensors(tensors: Sequence[Tensor], sizes: Sequence[Var]) -> list[dict[str, Any]]:
    """A node is `[op, dtype, attribute, *positions of its operands]`."""
    position = {tensor: place for place, tensor in enumerate(tensors)}
    steps = list(dict.fromkeys(tensor.form.step for tensor in tensors if isinstance(tensor.form, TimeForm)))
    return [_describe_tensor(tensor, position, sizes, steps) for tensor in tensors]


def parse_tensors(entries: Sequence[Mapping[str, Any]], sizes: Sequence[Var | int]) -> list[Tensor]:
    """With every check that defining them makes: the data may have been edited. A size may be a number."""
    tensors: list[Tensor] = []
    counts = {entry["form"][1]: _extent(entry["steps"], sizes) for entry in entries if "steps" in entry}
    steps = {number: Var("t", placeholder([extent_term(n)]).extents[0], "step") for number, n in counts.items()}
    for entry in entries:
        tensors.append(_tensor(entry, tensors, sizes, steps))
    return tensors


def _describe_tensor(
    tensor: Tensor, position: Mapping[Tensor, int], sizes: Sequence[Var], steps: Sequence[Var]
) -> dict[str, Any]:
    shape = [_describe_extent(extent, sizes) for extent in tensor.extents]
    entry: dict[str, Any] = {"name": tensor.name, "dtype": tensor.dtype, "shape": shape}
    if tensor.body is None:
        return entry
    axes = (*tensor.axes, *tensor.reduce_axes)
    if tensor.form is not None:
        entry["form"] = _describe_form(tensor.form, position, steps)
    if isinstance(tensor.form, LoopResult):
        entry["steps"] = _describe_extent(tensor.form.step.extent or ZERO, sizes)
    return entry | {
        "axes": [axis.name for axis in axes],
        "reducer": _describe_monoid(tensor.reducer) if isinstance(tensor.reducer, Monoid) else tensor.reducer,
        "reduce_shape": [_describe_extent(axis.extent, sizes) for axis in tensor.reduce_axes if axis.extent],
        "nodes": _describe_nodes(tensor.body, position, axes, sizes, steps),
    }


def _describe_nodes(
    root: Expr, position: Mapping[Tensor, int], axes: Sequence[Var], sizes: Sequence[Var], steps: Sequence[Var]
) -> list[list[Any]]:
    places: dict[Expr, int] = {}
    nodes = []
    for node in postorder(root):
        places[node] = len(places)
        op, attribute = ("step", steps.index(node)) if node in steps else _describe_node(node, position, axes, sizes)
        nodes.append([op, node.dtype, attribute, *(places[child] for child in children(node))])
    return nodes


def _describe_monoid(monoid: Monoid) -> Any:
    if monoid.name in _POSITIONS:
        return monoid.name
    position = {operand: place for place, operand in enumerate(monoid.operands)}
    combine, start = (_describe_nodes(each, position, (), (), ()) for each in (monoid.combine, monoid.identity))
    return {"combine": combine, "identity": start, "commutative": monoid.commutative, "pick": monoid.pick}


def _monoid(data: Any, body: Expr) -> Monoid:
    dtypes = [part.dtype for part in parts_of(body)]
    if data in _POSITIONS and dtypes[1:] in (["int32"], [INDEX]):
        return position_monoid(data, dtypes)
    operands = monoid_operands(dtypes)
    combine, start = _root(data["combine"], {}, operands), _root(data["identity"], {}, ())
    matching = all([part.dtype for part in parts_of(each)] == dtypes for each in (combine, start))
    if not matching or data["pick"] not in range(len(dtypes)) or not all(isinstance(x, Const) for x in parts_of(start)):
        raise ValueError("a reducer does not match its values")
    return Monoid("reduce", operands, combine, combine, start, bool(data["commutative"]), _integer(data["pick"]))


def _describe_form(form: Form, position: Mapping[Tensor, int], steps: Sequence[Var]) -> list[Any]:
    match form:
        case Scan(axis, reverse):
            return ["scan", axis, reverse]
        case Scatter(combine, dimensions):
            return ["scatter", combine, list(dimensions)]
        case Patch():
            return ["patch"]
        case LoopResult(step, updates, stacked):
            return ["result", steps.index(step), [[position[each] for each in pair] for pair in updates], stacked]
    return ["state" if isinstance(form, LoopState) else "update", steps.index(form.step)]


def _form(data: Any, tensors: Sequence[Tensor], steps: Mapping[int, Var]) -> Form | None:
    match data:
        case None:
            return None
        case ["scan", axis, bool(reverse)]:
            return Scan(_integer(axis), reverse)
        case ["scatter", combine, dimensions]:
            return Scatter(combine, tuple(map(_integer, dimensions)))
        case ["patch"]:
            return Patch()
        case ["result", step, updates, bool(stacked)]:
            return LoopResult(steps[step], tuple((tensors[state], tensors[new]) for state, new in updates), stacked)
        case ["state" | "update" as role, step]:
            return (LoopState if role == "state" else LoopUpdate)(steps[step])
    raise ValueError(f"{data!r} is no form of a stage")


def _describe_node(
    node: Expr, position: Mapping[Tensor, int], axes: Sequence[Var], sizes: Sequence[Var]
) -> tuple[str, int | str | None]:
    match node:
        case Const():  # JSON has no infinity or NaN
            return "const", repr(float(node.value)) if is_float(node.dtype) else int(node.value)
        case Var():
            return ("size", sizes.index(node)) if node.kind == "size" else ("axis", axes.index(node))
        case Read():
            return "read", position[node.tensor]
        case Unary() | Binary():
            return node.op, None
        case Cast():
            return "cast", None
        case Bundle():
            return "bundle", None
        case Previous():
            return "previous", None
        case Select():
            return "where", None
    raise TypeError(f"a tensor's body cannot hold a {type(node).__name__}")


def _describe_extent(extent: Affine, sizes: Sequence[Var]) -> Any:
    """An integer, or `[offset, [weight, size], [weight, op, left, right], ...]` in an order of its own."""

    def describe_atom(atom: Var | Atom) -> list[Any]:
        if isinstance(atom, Var):
            return [sizes.index(atom)]
        sides = [_describe_extent(side, sizes) for side in (atom.left, atom.right)]
        return [atom.op, *(sorted(sides, key=str) if atom.op == "*" else sides)]

    terms = sorted(([weight, *describe_atom(atom)] for atom, weight in extent.terms.items()), key=str)
    return [extent.offset, *terms] if terms else extent.offset


def _extent(data: Any, sizes: Sequence[Any]) -> Affine:
    offset, *terms = data if isinstance(data, list) else [data]
    total = affine(_integer(offset))
    for weight, first, *sides in terms:
        atom = OPERATIONS[first](*(_extent(side, sizes) for side in sides)) if sides else affine(sizes[first])
        total += atom * _integer(weight)
    return total


def _tensor(
    entry: Mapping[str, Any], tensors: Sequence[Tensor], sizes: Sequence[Any], steps: Mapping[int, Var]
) -> Tensor:
    shape = [extent_term(_extent(extent, sizes)) for extent in entry["shape"]]
    declared = placeholder(shape, entry["dtype"], entry["name"])
    if "nodes" not in entry:
        return declared
    names, reducer = [str(name) for name in entry["axes"]], entry["reducer"]
    axes = tuple(Var(name, extent) for name, extent in zip(names[: len(shape)], declared.extents, strict=True))
    reduce_axes: tuple[Any, ...] = tuple(
        reduce_axis(extent_term(_extent(extent, sizes)), name).node
        for name, extent in zip(names[len(shape) :], entry["reduce_shape"], strict=True)
    )
    variables: dict[str, Any] = {
        "axis": axes + reduce_axes,
        "step": steps,
        "size": [as_expr(affine(size)) for size in sizes],
    }
    body, form = _root(entry["nodes"], variables, tensors), _form(entry.get("form"), tensors, steps)
    bundled = isinstance(reducer, dict) or reducer in _POSITIONS
    reducer = _monoid(reducer, body) if bundled else reducer
    known = (bundled or reducer in COMBINER) if reduce_axes and not form else reducer is None
    if not known or result_type(reducer, body) != declared.dtype or _has_stray_bundle(body, bundled):
        raise ValueError(f"stage {declared.name} does not match its body")
    return checked_tensor(declared.name, axes, body, reducer, reduce_axes, form)


def _has_stray_bundle(body: Expr, bundled: bool) -> bool:
    parts = parts_of(body) if bundled else (body,)
    return any(isinstance(node, Bundle) for part in parts for node in postorder(part))


def _root(rows: Sequence[Any], variables: Mapping[str, Any], tensors: Sequence[Tensor]) -> Expr:
    nodes: list[Expr] = []
    for op, dtype, attribute, *places in rows:
        operands = [nodes[place] for place in places]
        nodes.append(variables[op][attribute] if op in variables else _node(op, dtype, attribute, operands, tensors))
    return nodes[-1]


def _node(op: str, dtype: str, attribute: Any, operands: Sequence[Expr], tensors: Sequence[Tensor]) -> Expr:
    types = [operand.dtype for operand in operands]
    match op, operands:
        case "const", [] if dtype in DTYPES:
            number = float(attribute) if is_float(dtype) else _integer(attribute)
            return Const(np.dtype(dtype_name(dtype)).type(number).item(), dtype)
        case "read", _ if types == [INDEX] * tensors[attribute].ndim:
            return Read(tensors[attribute], tuple(operands))
        case "bundle", _ if types[:1] == [dtype]:
            return Bundle(tuple(operands))
        case "previous", [initial] if types == [dtype]:
            return Previous(initial, dtype)
        case "at", [index, value] if types == [INDEX, dtype]:
            return Binary(op, index, value, dtype)
        case "cast", [operand] if dtype in DTYPES:
            return Cast(operand, dtype_name(dtype))
        case "where", [condition, then, otherwise] if types == [BOOL, dtype, dtype]:
            return Select(condition, then, otherwise, dtype)
        case _, [operand] if op in ("-", *_PREFIX_ONLY) and dtype == types[0] and dtype in _OPERAND_TYPES[op]:
            return Unary(op, operand, dtype)
        case _, [left, right] if op not in _PREFIX_ONLY and types[0] == types[1] and types[0] in _OPERAND_TYPES[op]:
            return Binary(op, left, right, BOOL if op in COMPARISONS else left.dtype)
    raise ValueError(f"{op!r} cannot make a {dtype} of {types}")


def _integer(value: Any) -> int:
    if type(value) is not int:
        raise TypeError(f"{value!r} is not an integer")
    return value
