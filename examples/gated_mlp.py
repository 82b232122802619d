"""A gated MLP (SwiGLU), composed from operators: three matrix products with the activation and gate fused in.

tilewright tune examples/gated_mlp.py:gated_mlp
"""

import numpy as np

import tilewright as tw
from tilewright import ops


def gated_mlp(tokens=128, width=256, hidden=704):
    x = tw.placeholder((tokens, width), name="x")
    w_gate, w_up = (tw.placeholder((width, hidden), name=name) for name in ("w_gate", "w_up"))
    w_down = tw.placeholder((hidden, width), name="w_down")
    gate, up = ops.matmul(x, w_gate, name="gate"), ops.matmul(x, w_up, name="up")
    down = ops.matmul(ops.multiply(ops.silu(gate), up, "gated"), w_down, name="down")
    return tw.Workload([x, w_gate, w_up, w_down], [down], "gated_mlp")


def with_numpy(x, w_gate, w_up, w_down):
    gate = x @ w_gate
    return (gate / (1 + np.exp(-gate)) * (x @ w_up)) @ w_down


def with_loops(x, w_gate, w_up, w_down):
    width, hidden = w_gate.shape
    down = np.zeros_like(x)
    for t in range(len(x)):
        gate, up = np.zeros(hidden, np.float32), np.zeros(hidden, np.float32)
        for k in range(width):
            value = x[t, k]
            for h in range(hidden):
                gate[h] += value * w_gate[k, h]
                up[h] += value * w_up[k, h]
        for h in range(hidden):
            gated = gate[h] / (np.float32(1) + np.exp(-gate[h])) * up[h]
            for k in range(width):
                down[t, k] += gated * w_down[h, k]
    return down
