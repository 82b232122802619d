"""How a thread computes indices and expressions, where that differs from a CPU."""

from tilewright.kernels.backends.gpu.hardware import WARP
from tilewright.kernels.backends.gpu.lower.reduction import SHUFFLE
from tilewright.kernels.codegen.builder import Value
from tilewright.kernels.codegen.expressions import Evaluator
from tilewright.kernels.codegen.frame import Frame, fits_32_bits
from tilewright.kernels.codegen.masks import Mask
from tilewright.kernels.expr.dtypes import DTYPES, INDEX, is_float, same_width_int
from tilewright.kernels.expr.nodes import Expr, Holds, Unary
from tilewright.kernels.index.affine import Affine, Atom, Var, affine


class ThreadFrame(Frame):
    """A GPU's registers have 32 bits, so whatever fits in them is computed in them."""

    def compute(self, index: Affine) -> Value:
        return self._compute(index, _width(index))

    def _compute(self, index: Affine, dtype: str) -> Value:
        if index.terms and self.lane not in index.variables:
            return self._sum(index, _width(index)).convert(dtype)
        return super()._compute(index, dtype)

    def _atom(self, atom: Var | Atom, dtype: str) -> Value:
        return super()._atom(atom, _width(affine(atom))).convert(dtype)


class ThreadEvaluator(Evaluator):
    def _compute(self, node: Expr) -> Value:
        if isinstance(node, Unary) and node.op.startswith(SHUFFLE):
            value, distance = self._value(node.operand), int(node.op.removeprefix(SHUFFLE))
            return packed([_shuffled(value.lane(lane), distance) for lane in range(value.lanes)])
        return super()._compute(node)

    def _condition(self, node: Expr) -> Mask:
        frame = self._frame
        if isinstance(node, Holds) and frame.lane in node.value.variables:
            coarse = frame.resolve(node.value) // frame.lanes  # which has the same sign
            if frame.lane not in coarse.variables:  # no edge cuts through a vector, so it can be moved whole
                node = Holds(coarse)
        return super()._condition(node)


def packed(scalars: list[Value]) -> Value:
    """A vector of these lanes."""
    first = scalars[0]
    if len(scalars) == 1:
        return first
    vector = Value(first.builder, "poison", first.dtype, len(scalars))
    for lane, scalar in enumerate(scalars):
        text = f"insertelement {vector}, {scalar}, i32 {lane}"
        vector = first.builder.pure(text, first.dtype, len(scalars), vector, scalar)
    return vector


def _shuffled(value: Value, distance: int) -> Value:
    """The instruction moves 32 bits."""
    builder, dtype = value.builder, value.dtype
    if is_float(dtype):
        return _shuffled(value.bitcast(same_width_int(dtype)), distance).bitcast(dtype)
    if DTYPES[dtype].bytes == 8:
        low, high = (_shuffled(half.convert("int32"), distance).convert(dtype) for half in (value, value >> 32))
        return (low & 0xFFFFFFFF) | (high << 32)
    every_lane, offset, last_lane = (builder.constant(number, "int32") for number in (-1, distance, WARP - 1))
    call = builder.declare(
        "llvm.nvvm.shfl.sync.bfly.i32", "i32", [every_lane, value.convert("int32"), offset, last_lane]
    )
    return builder.here(call, "int32").convert(dtype)


def _width(index: Affine) -> str:
    return "int32" if fits_32_bits(index) else INDEX
