"""A stage's body as the reference evaluates it: a list of nodes whose last few multiply to one term."""

from dataclasses import dataclass
from math import prod

from tilewright.kernels.expr.nodes import Binary, Expr, Read, Tensor, Unary, Var
from tilewright.kernels.expr.walk import children, nodes_above, postorder

_MOST_FACTORS = 8
_PRODUCTS_PER_STEP = 50  # how many multiply-adds of a matrix product cost as much as one elementwise step
_STEPS_PER_ERF = 10  # NumPy has none, so it goes through Python


@dataclass(frozen=True, eq=False)
class Formula:
    """A sum's body is split into `factors` where none of them spans all its axes: the sum is then a matrix product."""

    factors: tuple[Expr, ...]
    nodes: tuple[Expr, ...]  # all that the factors need, operands first
    axes_of: dict[Expr, frozenset[Var]]
    from_data: set[Expr]

    def work(self, extents: dict[Var, int]) -> float:
        """The cost of evaluating the stage over `extents`, in elementwise steps."""
        steps = sum(
            prod(extents[axis] for axis in self.axes_of[node])
            * (_STEPS_PER_ERF if isinstance(node, Unary) and node.op == "erf" else 1)
            for node in self.nodes
        )
        used = frozenset[Var]().union(*(self.axes_of[factor] for factor in self.factors))
        return steps + prod(extents[axis] for axis in used) / _PRODUCTS_PER_STEP

    def gathers(self) -> list[Read]:
        return [node for node in self.nodes if isinstance(node, Read) and not self.from_data.isdisjoint(node.indices)]


def formula_of(tensor: Tensor) -> Formula:
    assert tensor.body is not None
    axes_of: dict[Expr, frozenset[Var]] = {}
    factors_of: dict[Expr, tuple[Expr, ...]] = {}
    for node in postorder(tensor.body):
        operands = children(node)
        own = node.variables if isinstance(node, Var) and node.kind != "size" else frozenset()
        axes_of[node] = own.union(*(axes_of[each] for each in operands))
        factors_of[node] = (node,)
        if tensor.reducer == "sum" and isinstance(node, Binary) and node.op == "*":
            parts = factors_of[node.left] + factors_of[node.right]
            if len(parts) <= _MOST_FACTORS and all(axes_of[part] != axes_of[node] for part in parts):
                factors_of[node] = parts
    factors = factors_of[tensor.body]
    nodes = tuple(dict.fromkeys(node for factor in factors for node in postorder(factor)))
    return Formula(factors, nodes, axes_of, nodes_above(tensor.body, Read))
