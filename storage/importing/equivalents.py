"""Our spec for a computation that a log names. Where it is not plainly the same computation, there is none."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from tilewright.kernels.errors import InputError
from tilewright.kernels.ops.specs import make_spec, workload

_DTYPE = re.compile(r"(b?float|u?int)\d+")
_OTHER_WORK = {"add", "bias", "relu", "gelu", "sparse", "transpose", "transposed", "backward", "grad"}


def spec(operator: str, **parameters: object) -> str | None:
    """The canonical spec, or None if the parameters are outside what we offer, as int4 is."""
    try:
        made = make_spec(operator, parameters.items())
        made.workload()
    except InputError:
        return None
    return str(made)


def constants_of(spec: str) -> tuple[str, ...]:
    """A layer's weights are constant in use, and TVM's tasks leave their packing out of the time."""
    return {"conv2d": ("W",), "dense": ("W", "bias")}.get(spec.partition(":")[0], ())


@lru_cache(maxsize=4096)
def key_of(spec: str) -> str:
    """Of the workload that the suite written from a log tunes."""
    made, constants = workload(spec), constants_of(spec)
    return (made.with_constants(*constants) if constants else made).key


@lru_cache(maxsize=4096)
def named_spec(name: str, arguments_json: str, tiled_extents: tuple[int, ...] = ()) -> str | None:
    """For a template or function name and its arguments, among which a tensor is `["TENSOR", shape, dtype]`."""
    arguments = json.loads(arguments_json)
    words = set(re.split(r"[^a-z0-9]+", name.lower()))
    tensors = [each for each in arguments if _is_tensor(each)]
    shapes, rest = [each[1] for each in tensors], [each for each in arguments if not _is_tensor(each)]
    dtypes = {each[2] for each in tensors} | {each for each in rest if isinstance(each, str) and _DTYPE.fullmatch(each)}
    if words & _OTHER_WORK or len(dtypes) > 1:
        return None
    dtype = next(iter(dtypes), "float32")
    flags = [each for each in rest if isinstance(each, bool)]  # whether A and B are transposed
    if "conv2d" in words:
        return _conv2d(words, shapes, rest, dtype)
    if not words & {"dense", "matmul", "mm", "gemm"}:
        return None
    if not shapes:
        return None if words & {"dense", "batch"} else _matmul_by_sizes(rest, tiled_extents, dtype)
    # TVM's dense and batch_matmul take their second operand transposed, unless flags say otherwise.
    transposed = flags or [False, bool(words & {"dense", "batch"})]
    match shapes, transposed:
        case [[m, k], [n, depth], *_], [False, True] if k == depth:
            return spec("dense", m=m, n=n, k=k, dtype=dtype)
        case [[m, k], [depth, n]], [False, False] if k == depth:
            return spec("matmul", m=m, n=n, k=k, dtype=dtype)
        case [[b, m, k], [batch, depth, n]], [False, False] if (b, k) == (batch, depth):
            return spec("batch_matmul", b=b, m=m, n=n, k=k, dtype=dtype)
    return None


def _is_tensor(argument: object) -> bool:
    match argument:
        case ["TENSOR", list(shape), str()]:
            return all(type(extent) is int for extent in shape)
    return False


def _matmul_by_sizes(arguments: Sequence[Any], tiled_extents: tuple[int, ...], dtype: str) -> str | None:
    sizes = [each for each in arguments if not isinstance(each, str)]
    if len(sizes) != 3 or not all(type(size) is int for size in sizes):
        return None
    # The order of the arguments is the user's. Ansor tiles rows, columns, then the sum, which settles it.
    # Without that, it is the order of TVM's tutorials.
    m, n, k = tiled_extents if sorted(tiled_extents) == sorted(sizes) else (sizes[0], sizes[2], sizes[1])
    return spec("matmul", m=m, n=n, k=k, dtype=dtype)


def _conv2d(words: set[str], shapes: Sequence[Sequence[int]], arguments: Sequence[Any], dtype: str) -> str | None:
    layouts = words | {each.lower() for each in arguments if isinstance(each, str)}
    settings = [_uniform(each) for each in arguments if isinstance(each, int | list)]
    if layouts & {"nhwc", "hwcn", "hwnc"} or None in settings:
        return None
    match shapes, settings:
        case [[n, c, h, w], [f, per_group, kernel, width]], [stride, pad, *more] if kernel == width and per_group > 0:
            if "depthwise" in words:  # its weights are [channels, multiplier, height, width]
                f, per_group = f * per_group, 1
            if c % per_group == 0:
                window = {"kernel": kernel, "stride": stride, "pad": pad, "dilation": more[0] if more else 1}
                return spec("conv2d", n=n, c=c, h=h, w=w, f=f, **window, groups=c // per_group, dtype=dtype)
    return None


def _uniform(setting: int | list[Any]) -> int | None:
    """A stride, padding or dilation that is the same on every side, which is all that our spec can say."""
    values = setting if isinstance(setting, list) else [setting]
    return values[0] if values and all(type(value) is int and value == values[0] for value in values) else None
