"""Harris corner response: a stencil of several stages. Gradients, their products, box sums, and a score.

tilewright tune examples/harris.py:harris
"""

import numpy as np

import tilewright as tw
from tilewright import ops

SENSITIVITY = 0.04


def harris(height=1024, width=1024):
    image = tw.placeholder((height + 4, width + 4), name="image")

    def smoothed(name, slope):
        return tw.compute(
            (height + 2, width + 2), lambda y, x: slope(y, x, 0) + 2 * slope(y, x, 1) + slope(y, x, 2), name
        )

    def box(plane):
        rows = tw.compute(
            (height, width + 2), lambda y, x: plane[y, x] + plane[y + 1, x] + plane[y + 2, x], f"{plane.name}_rows"
        )
        return tw.compute(
            (height, width), lambda y, x: rows[y, x] + rows[y, x + 1] + rows[y, x + 2], f"{plane.name}_box"
        )

    gx = smoothed("gx", lambda y, x, step: image[y + step, x + 2] - image[y + step, x])
    gy = smoothed("gy", lambda y, x, step: image[y + 2, x + step] - image[y, x + step])
    sums = box(ops.multiply(gx, gx, "xx")), box(ops.multiply(gy, gy, "yy")), box(ops.multiply(gx, gy, "xy"))
    score = ops.elementwise(lambda xx, yy, xy: xx * yy - xy * xy - SENSITIVITY * (xx + yy) ** 2, *sums, name="score")
    return tw.Workload([image], [score], "harris")


def with_numpy(image):
    def box(plane):
        rows = plane[:-2] + plane[1:-1] + plane[2:]
        return rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]

    dx, dy = image[:, 2:] - image[:, :-2], image[2:] - image[:-2]
    gx, gy = dx[:-2] + 2 * dx[1:-1] + dx[2:], dy[:, :-2] + 2 * dy[:, 1:-1] + dy[:, 2:]
    xx, yy, xy = box(gx * gx), box(gy * gy), box(gx * gy)
    return xx * yy - xy * xy - SENSITIVITY * (xx + yy) ** 2


def with_loops(image):
    height, width = image.shape[0] - 4, image.shape[1] - 4
    gx, gy = np.empty((height + 2, width + 2), np.float32), np.empty((height + 2, width + 2), np.float32)
    two = np.float32(2)
    for y in range(height + 2):
        top, middle, bottom = image[y], image[y + 1], image[y + 2]
        for x in range(width + 2):
            gx[y, x] = (top[x + 2] - top[x]) + two * (middle[x + 2] - middle[x]) + (bottom[x + 2] - bottom[x])
            gy[y, x] = (bottom[x] - top[x]) + two * (bottom[x + 1] - top[x + 1]) + (bottom[x + 2] - top[x + 2])
    score = np.empty((height, width), np.float32)
    for y in range(height):
        for x in range(width):
            xx = yy = xy = np.float32(0)
            for dy in range(3):
                for dx in range(3):
                    a, b = gx[y + dy, x + dx], gy[y + dy, x + dx]
                    xx, yy, xy = xx + a * a, yy + b * b, xy + a * b
            score[y, x] = xx * yy - xy * xy - np.float32(SENSITIVITY) * (xx + yy) * (xx + yy)
    return score
