"""The operators in PyTorch, eager and compiled, on tensors that share the arrays' memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from tilewright.tasks.bench.peers import Call, Problem, on_first_call


@contextmanager
def using_threads(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with torch.inference_mode():
            yield
    finally:
        torch.set_num_threads(before)


def calls(problem: Problem) -> Iterator[Call]:
    if problem.is_quantized:  # it has these only on its own tensors and layouts
        return
    yield from eager_calls(problem)
    yield on_first_call(partial(_compiled, problem))


def eager_calls(problem: Problem) -> Iterator[Call]:
    inputs, out, p = [torch.as_tensor(x) for x in problem.inputs], torch.as_tensor(problem.out), problem.parameters
    x = inputs[0]
    match problem.operator, inputs:
        case "matmul", [a, b]:
            yield lambda: torch.mm(a, b, out=out)
        case "batch_matmul", [a, b]:
            yield lambda: torch.bmm(a, b, out=out)
        case "dense", [_, weights, bias]:
            activate, transposed = _ACTIVATIONS[p["activation"]], weights.T
            yield lambda: activate(torch.addmm(bias, x, transposed, out=out))
            yield lambda: activate(functional.linear(x, weights, bias))
        case "conv2d", [_, weights]:
            yield from _in_both_layouts(partial(_convolve, problem), x, weights)
        case "conv2d_bn_relu", [_, weights, bias, scale, offset]:

            def fold(weights: Any) -> tuple[Any, Any]:
                return weights * scale[:, None, None, None], torch.addcmul(offset, bias, scale)

            def rectified(image: Any, weights: Any, shift: Any) -> Any:
                return _convolve(problem, image, weights, shift).relu_()

            if len(problem.constants) == len(inputs) - 1:
                yield from _in_both_layouts(rectified, x, *fold(weights))
            else:
                yield from _in_both_layouts(lambda image, weights: rectified(image, *fold(weights)), x, weights)
            gain, shift = scale[:, None, None], offset[:, None, None]
            yield lambda: torch.addcmul(shift, _convolve(problem, x, weights, bias), gain, out=out).relu_()
        case "max_pool2d" | "avg_pool2d", _:
            pool = getattr(functional, problem.operator)
            yield from _in_both_layouts(lambda image: pool(image, p["kernel"], p["stride"], p["pad"]), x)
        case "softmax", _:
            yield lambda: torch.softmax(x, 1, out=out)
        case "row_sum", _:
            ones = torch.ones_like(x[0])
            yield lambda: torch.sum(x, 1, dtype=x.dtype, out=out)
            yield lambda: torch.mv(x, ones, out=out)
        case "transpose", _:
            transposed = x.T
            yield lambda: out.copy_(transposed)
        case "layer_norm", [_, gamma, beta]:
            yield lambda: torch.layer_norm(x, gamma.shape, gamma, beta, p["eps"])
        case "attention", [q, k, v]:
            yield from _attention(q, k, v, out)


_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {"none": lambda x: x, "relu": torch.relu_, "gelu": torch.ops.aten.gelu_}


def _convolve(problem: Problem, image: Any, weights: Any, bias: Any = None) -> Any:
    p = problem.parameters
    return torch.conv2d(image, weights, bias, p["stride"], p["pad"], p["dilation"], p["groups"])


def _in_both_layouts(function: Callable[..., Any], *tensors: Any) -> Iterator[Call]:
    """As inside a network, channels-last images and filters are converted beforehand, and the result not at all."""
    yield partial(function, *tensors)
    yield partial(function, *map(_channels_last, tensors))


def _channels_last(tensor: Any) -> Any:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _compiled(problem: Problem) -> Call:
    """With freezing, which folds and packs the parameters."""
    tensors = [_channels_last(torch.as_tensor(array)) for array in problem.inputs]
    fixed = [torch.nn.Parameter(tensors[place], requires_grad=False) for place in problem.constants]

    class Operator(torch.nn.Module):  # type: ignore[misc, unused-ignore]  # only where PyTorch is not installed
        def __init__(self) -> None:
            super().__init__()
            self.fixed = torch.nn.ParameterList(fixed)

        def forward(self, *given: Any) -> Any:
            inputs = list(given)
            for place, constant in zip(problem.constants, self.fixed, strict=True):
                inputs.insert(place, constant)
            return _formula(problem, inputs)

    torch.compiler.reset()  # it gives up on a function after a few shapes
    options: dict[str, Any] = {"freezing": True, "compile_threads": 1}
    compiled = torch.compile(Operator().eval(), fullgraph=True, dynamic=False, options=options)
    return partial(compiled, *(tensor for place, tensor in enumerate(tensors) if place not in problem.constants))


def _formula(problem: Problem, inputs: list[Any]) -> Any:
    p, x = problem.parameters, inputs[0]
    match problem.operator:
        case "matmul" if problem.constants == (1,):  # only a linear layer's weights are packed
            return functional.linear(x, inputs[1].T)
        case "matmul" | "batch_matmul":
            return x @ inputs[1]
        case "dense":
            return _ACTIVATIONS[p["activation"]](functional.linear(*inputs))
        case "conv2d":
            return _convolve(problem, *inputs)
        case "conv2d_bn_relu":
            _, weights, bias, scale, offset = inputs
            return _convolve(problem, x, weights * scale[:, None, None, None], bias * scale + offset).relu()
        case "max_pool2d" | "avg_pool2d":
            return getattr(functional, problem.operator)(x, p["kernel"], p["stride"], p["pad"])
        case "softmax":
            return x.softmax(1)
        case "row_sum":
            return x.sum(1)
        case "transpose":
            return x.T.contiguous()
        case "layer_norm":
            return torch.layer_norm(x, inputs[1].shape, inputs[1], inputs[2], p["eps"])
        case "attention":
            return functional.scaled_dot_product_attention(*(each[None] for each in inputs))[0]
    raise NotImplementedError(problem.operator)


def _attention(q: Any, k: Any, v: Any, out: Any) -> Iterator[Call]:
    batched = q[None], k[None], v[None]  # the fused kernel wants a batch
    yield lambda: functional.scaled_dot_product_attention(*batched)[0]
    scores, transposed = q.new_empty((*q.shape[:2], q.shape[1])), k.mT

    def stepwise() -> Any:
        torch.baddbmm(scores, q, transposed, beta=0, alpha=q.shape[2] ** -0.5, out=scores)
        return torch.bmm(torch.softmax(scores, 2, out=scores), v, out=out)

    yield stepwise
