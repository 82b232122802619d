"""Random attention layers with a cache. A session that is fed tokens in pieces must give what NumPy does for all."""

import tempfile
import warnings
from random import Random

import numpy as np

import tilewright as tw
from tests.kernels.frontends.onnx.graphs import GraphWriter


def rotated(x, cos, sin, interleaved):
    first, second = (np.s_[..., ::2], np.s_[..., 1::2]) if interleaved else np.split(np.arange(x.shape[-1]), 2)
    first, second = (first, second) if interleaved else ((..., first), (..., second))
    result, cos, sin = x.copy(), cos[: x.shape[1], None], sin[: x.shape[1], None]
    result[first], result[second] = x[first] * cos - x[second] * sin, x[second] * cos + x[first] * sin
    return result


def attention(q, k, v, window=0, cap=0):
    """Each is `[batch, tokens, heads, size]`."""
    k, v = (x.repeat(q.shape[2] // k.shape[2], 2) for x in (k, v))
    scores, back = np.einsum("bshd,bthd->bhst", q, k) / q.shape[-1] ** 0.5, np.subtract.outer(*[range(q.shape[1])] * 2)
    weights = np.exp(np.tanh(scores / cap) * cap if cap else scores) * (back >= 0) * (back < (window or np.inf))
    return np.einsum("bhst,bthd->bshd", weights / weights.sum(-1, keepdims=True), v)


def as_one_node(rng, g, given, pasts, arrays):
    """As ONNX Runtime's model builder writes it."""
    (q, k, v), mask = arrays, "mask"
    lengths = g.Cast(g.Sub(g.ReduceSum(mask, [1], keepdims=0), [1]), to=6), g.Cast(g.Gather(g.Shape(mask), 1), to=6)
    window, cap, tables = rng.choice([0, 0, 3, 20]), rng.choice([0, 0, 1.5]), []
    settings = {"num_heads": q.shape[2], "kv_num_heads": k.shape[2], "local_window_size": window or -1}
    if rng.random() < 0.6:
        angles = g.weights(q.shape[1], q.shape[3] // 2, scale=3)
        tables = np.cos(angles), np.sin(angles)
        settings |= {"do_rotary": 1, "rotary_interleaved": rng.randrange(2)}
        q, k = (rotated(x, *tables, settings["rotary_interleaved"]) for x in (q, k))
    given = rng.choice([given, [g.Concat(*given, axis=2), "", ""]])
    settings |= {"softcap": float(cap), "domain": "com.microsoft"}
    return g.GroupQueryAttention(*given, *pasts, *lengths, *tables, outputs=3, **settings), attention(
        q, k, v, window, cap
    )


def spelt_out(rng, g, given, pasts, arrays):
    """As PyTorch exports it, with a scale on both the queries and the whole cache."""
    heads, groups, size = arrays[0].shape[2], *arrays[1].shape[2:]
    q, *new = (g.Transpose(g.Reshape(x, [0, 0, -1, size]), perm=[0, 2, 1, 3]) for x in given)
    caches = [g.Concat(*pair, axis=2) for pair in zip(pasts, new, strict=True)]
    k, v = (
        g.Reshape(g.Expand(g.Unsqueeze(x, [2]), [1, 1, heads // groups, 1, 1]), [0, heads, -1, size]) for x in caches
    )
    scale, total = np.array(size**-0.25, arrays[0].dtype), g.Gather(g.Shape(caches[0]), 2)
    scale = g.CastLike(scale, q)
    scores = g.MatMul(g.Mul(q, scale), g.Mul(g.Transpose(k, perm=[0, 1, 3, 2]), scale))
    own = g.Unsqueeze(g.Range(g.Gather(g.Shape(pasts[0]), 2), total, 1), [1])
    scores = g.Where(g.LessOrEqual(g.Range(0, total, 1), own), scores, g.CastLike(-np.inf, q))
    mixed = g.Reshape(g.Transpose(g.MatMul(g.Softmax(scores), v), perm=[0, 2, 1, 3]), [0, 0, -1])
    return (mixed, *caches), attention(*arrays)


def check_case(seed):
    rng, g = Random(seed), GraphWriter(opset=18)
    batch, groups, share, size = (rng.choice(each) for each in ([1, 1, 3], [1, 2, 3], [1, 1, 3], [2, 16, 24]))
    counts, dtype = rng.choices([1, 1, 2, 7, 70], k=4), rng.choice(["float32", "float32", "float16"])
    arrays = [g.weights(batch, sum(counts), n, size, scale=1).astype(dtype) for n in (groups * share, groups, groups)]
    given = [g.input(name, ["batch", "new", x.shape[2] * size], dtype) for name, x in zip("qkv", arrays, strict=True)]
    pasts = [g.input(f"past.{kind}", ["batch", groups, "past", size], dtype) for kind in "kv"]
    g.input("mask", ["batch", "total"], "int64")
    (y, *caches), wanted = rng.choice([as_one_node, spelt_out])(rng, g, given, pasts, [np.float64(x) for x in arrays])
    with tempfile.TemporaryDirectory() as store, warnings.catch_warnings(action="ignore", category=tw.UntunedWarning):
        model = tw.load_model(g.model(y, *caches).SerializeToString(), rng.choice([1, 2]), store)
        session, ends = model.session(dict(zip(caches, pasts, strict=True))), np.cumsum(counts)
        for start, end in zip(ends - counts, ends, strict=True):
            piece = [x[:, start:end].reshape(batch, end - start, -1) for x in (*arrays, wanted)]
            result = session(*piece[:3], np.ones((batch, end), "int64"))
            np.testing.assert_allclose(result, piece[3], 0, 1e-5 if dtype == "float32" else 1e-2)
