"""A bilinear layer, `y[b, o] = left[b] @ weights[o] @ right[b]`: an einsum of three operands.

tilewright tune examples/bilinear.py:bilinear
"""

import numpy as np

import tilewright as tw

SUBSCRIPTS = "bi,oij,bj->bo"


def bilinear(batch=512, features=48, outputs=64):
    shapes = (batch, features), (outputs, features, features), (batch, features)
    return tw.einsum(SUBSCRIPTS, *shapes, name="bilinear")


def with_numpy(left, weights, right):
    """By hand, since `np.einsum` will not make an intermediate larger than its operands, and then uses no BLAS."""
    return np.matvec(np.tensordot(left, weights, (1, 1)), right)


def with_loops(left, weights, right):
    y = np.empty((len(left), len(weights)), np.float32)
    for b in range(len(left)):
        for o in range(len(weights)):
            total = np.float32(0)
            for i in range(left.shape[1]):
                row = np.float32(0)
                for j in range(right.shape[1]):
                    row += weights[o, i, j] * right[b, j]
                total += left[b, i] * row
            y[b, o] = total
    return y
