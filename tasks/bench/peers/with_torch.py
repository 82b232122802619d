"""The operators in eager PyTorch, on tensors that share the arrays' memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import functional

from tilewright.tasks.bench.peers import Call, Problem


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
            yield from _in_both_layouts(lambda image: _convolve(problem, image, weights), x, out)
        case "conv2d_bn_relu", [_, weights, bias, scale, offset]:
            by_filter = scale[:, None, None, None]

            def folded(image: Any) -> Any:
                return _convolve(problem, image, weights * by_filter, torch.addcmul(offset, bias, scale)).relu_()

            yield from _in_both_layouts(folded, x, out)
            gain, shift = scale[:, None, None], offset[:, None, None]
            yield lambda: torch.addcmul(shift, _convolve(problem, x, weights, bias), gain, out=out).relu_()
        case "max_pool2d" | "avg_pool2d", _:
            pool = getattr(functional, problem.operator)
            yield from _in_both_layouts(lambda image: pool(image, p["kernel"], p["stride"], p["pad"]), x, out)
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


def _in_both_layouts(function: Callable[[Any], Any], image: Any, out: Any) -> Iterator[Call]:
    """Converting to channels-last and back sometimes costs less than it gains."""
    yield lambda: function(image).contiguous()
    yield lambda: out.copy_(function(image.contiguous(memory_format=torch.channels_last)))


def _attention(q: Any, k: Any, v: Any, out: Any) -> Iterator[Call]:
    batched = q[None], k[None], v[None]  # the fused kernel wants a batch
    yield lambda: functional.scaled_dot_product_attention(*batched)[0]
    scores, transposed = q.new_empty((*q.shape[:2], q.shape[1])), k.mT

    def stepwise() -> Any:
        torch.baddbmm(scores, q, transposed, beta=0, alpha=q.shape[2] ** -0.5, out=scores)
        return torch.bmm(torch.softmax(scores, 2, out=scores), v, out=out)

    yield stepwise
