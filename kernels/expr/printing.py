"""Expressions as Python-like text."""

from tilewright.kernels.expr.nodes import (
    COMPARISONS,
    Binary,
    Bundle,
    Cast,
    Const,
    Expr,
    Holds,
    Index,
    Load,
    Previous,
    Read,
    Reduce,
    Select,
    Tensor,
    Unary,
    Var,
)
from tilewright.kernels.expr.walk import children, postorder
from tilewright.kernels.index.affine import Affine

_PRECEDENCE = dict.fromkeys(COMPARISONS, 1) | {"|": 2, "^": 3, "&": 4, "<<": 5, ">>": 5, "+": 6, "-": 6, "**": 9}
_PRECEDENCE |= dict.fromkeys(("*", "/", "//", "%"), 7)
_PREFIX, _TIGHTEST = 8, 10
_LONGEST = 2000  # shared nodes print once for each use, which can grow exponentially


def format_expr(root: Expr, brackets: str = "[]") -> str:
    """`brackets` go round a tensor's indices."""
    texts: dict[Expr, tuple[str, int]] = {}
    for node in postorder(root):
        text, precedence = _format_node(node, [texts[child] for child in children(node)], brackets)
        texts[node] = (text, precedence) if len(text) <= _LONGEST else (f"({text[:_LONGEST]} ...)", _TIGHTEST)
    return texts[root][0]


def format_definition(tensor: Tensor) -> str:
    """A computed tensor's right-hand side, with its reduction."""
    assert tensor.body is not None
    if tensor.reducer is None:
        return format_expr(tensor.body)
    return format_expr(Reduce(tensor.reducer, tensor.body, tensor.reduce_axes, tensor.dtype))


def format_condition(value: Affine) -> str:
    """`value >= 0`, written with positive terms on both sides."""
    below = -Affine({atom: weight for atom, weight in value.terms.items() if weight < 0})
    if below.terms:
        return f"{below} < {value + below + 1}"
    return f"{value - value.offset} >= {-value.offset}"


def _format_node(node: Expr, operands: list[tuple[str, int]], brackets: str) -> tuple[str, int]:
    def operand(position: int, needed: int) -> str:
        text, precedence = operands[position]
        return text if precedence >= needed else f"({text})"

    listed = ", ".join(text for text, _ in operands)
    match node:
        case Const():
            text = f"{node.value:.9g}" if node.dtype == "float32" else repr(node.value)
            return text, _PREFIX if node.value < 0 else _TIGHTEST
        case Var():
            return node.name, _TIGHTEST
        case Index():
            return str(node.value), _TIGHTEST if node.value.as_var() else _PRECEDENCE["+"]
        case Holds():
            return format_condition(node.value), _PRECEDENCE["<"]
        case Unary(op="within"):
            return operands[0]
        case Unary(op="-" | "~"):
            return node.op + operand(0, _PREFIX), _PREFIX
        case Binary() if node.op in _PRECEDENCE:
            level = _PRECEDENCE[node.op]
            left = operand(0, level + (node.op == "**" or node.op in COMPARISONS))
            return f"{left} {node.op} {operand(1, level + 1)}", level
        case Unary() | Binary():
            return f"{node.op}({listed})", _TIGHTEST
        case Cast():
            return f"{node.dtype}({listed})", _TIGHTEST
        case Previous():
            return f"prev({listed})", _TIGHTEST
        case Bundle():
            return f"({listed})", _TIGHTEST
        case Select():
            return f"where({listed})", _TIGHTEST
        case Read():
            return f"{node.tensor.name}{brackets[0]}{listed or '()'}{brackets[1]}", _TIGHTEST
        case Load():
            return f"{node.buffer.name}[{node.index}{' + ' if listed else ''}{listed}]", _TIGHTEST
        case Reduce():
            return f"{node.reducer}({listed}, axis=[{', '.join(axis.name for axis in node.axes)}])", _TIGHTEST
