"""More programs for `loops.py --more`. Each gives its workload, its inputs, and loops written by hand for Numba."""

import numpy as np
from numba import prange

import tilewright as tw
from tilewright.kernels.platform.cores import usable_cores

RANDOM = np.random.default_rng(0)
F = np.float32
PARTS = usable_cores()


def floats(*shape):
    return RANDOM.uniform(-1, 1, shape).astype(F)


def running_maximum():
    x = tw.placeholder(1 << 20, name="x")
    peak = tw.scan(x.shape, lambda prev, i: tw.maximum(prev, x[i]), init=-np.inf)
    fall = tw.compute(x.shape, lambda i: peak[i] - x[i])

    def loops(x):
        fall, peak = np.empty_like(x), x[0]
        for i in range(len(x)):
            peak = max(peak, x[i])
            fall[i] = peak - x[i]
        return fall

    return tw.Workload([x], [fall]), [floats(*x.shape)], [loops]


def discounted_returns():
    reward, done = tw.placeholder((256, 2048), name="reward"), tw.placeholder((256, 2048), "bool", name="done")
    returns = tw.scan(
        reward.shape, lambda prev, i, t: reward[i, t] + tw.where(done[i, t], 0, 0.99 * prev), reverse=True
    )

    def loops(reward, done):
        returns = np.empty_like(reward)
        for i in prange(len(reward)):
            last = F(0)
            for t in range(reward.shape[1] - 1, -1, -1):
                returns[i, t] = last = reward[i, t] + (F(0) if done[i, t] else F(0.99)) * last
        return returns

    return tw.Workload([reward, done], [returns]), [floats(*reward.shape), floats(*done.shape) > 0.9], [loops]


def segmented_sum(n=1 << 19):
    x, first = tw.placeholder(n, name="x"), tw.placeholder(n, "bool", name="first")

    def loops(x, first):
        out, total = np.empty_like(x), F(0)
        for i in range(len(x)):
            out[i] = total = (F(0) if first[i] else total) + x[i]
        return out

    return (
        tw.Workload([x, first], [tw.scan(n, lambda prev, i: tw.where(first[i], 0, prev) + x[i])]),
        [floats(n), floats(n) > 0.95],
        [loops],
    )


def biquad():
    x = tw.placeholder((20_000, 8), name="x")
    zero = tw.compute(8, lambda c: 0.0)

    def step(state, x):
        first, second = state
        y = 0.2 * x + first
        return (0.4 * x + 0.6 * y + second, 0.2 * x - 0.3 * y), y

    def loops(x):
        out, first, second = np.empty_like(x), np.zeros(8, F), np.zeros(8, F)
        for t in range(len(x)):
            for c in range(8):
                y = out[t, c] = F(0.2) * x[t, c] + first[c]
                first[c] = F(0.4) * x[t, c] + F(0.6) * y + second[c]
                second[c] = F(0.2) * x[t, c] - F(0.3) * y
        return out

    return tw.Workload([x], [tw.iterate(20_000, step, (zero, zero), over=x)[1]]), [floats(*x.shape)], [loops]


def edit_distance(size=1000):
    a, b = tw.placeholder(size, "uint8", name="a"), tw.placeholder(size, "uint8", name="b")

    def step(above, letter):
        def cell(left, j):
            diagonal = above[j - 1] + (b[j - 1] != letter[()]).astype("int32")
            return tw.minimum(left + 1, tw.where(j > 0, tw.minimum(above[j] + 1, diagonal), above[0] + 1))

        return tw.scan(size + 1, cell, init=1 << 20), None

    def loops(a, b):
        row = np.arange(len(b) + 1).astype(np.int32)
        for letter in a:
            diagonal = row[0]
            row[0] = left = diagonal + np.int32(1)
            for j in range(len(b)):
                above = row[j + 1]
                row[j + 1] = left = min(
                    left + np.int32(1), min(above + np.int32(1), diagonal + np.int32(b[j] != letter))
                )
                diagonal = above
        return row

    last, _ = tw.iterate(size, step, tw.compute(size + 1, lambda j: j.astype("int32")), over=a)
    return tw.Workload([a, b], [last]), list(RANDOM.integers(4, size=(2, size), dtype="uint8")), [loops]


def time_warping(n=1000):
    a, b = tw.placeholder(n, name="a"), tw.placeholder(n, name="b")

    def step(above, sample):
        def cell(left, j):
            return tw.where(
                j > 0, abs(b[j - 1] - sample[()]) + tw.minimum(left, tw.minimum(above[j], above[j - 1])), np.inf
            )

        return tw.scan(n + 1, cell), None

    def loops(a, b):
        row = np.full(len(b) + 1, F(1e30))
        row[0] = 0
        for sample in a:
            diagonal, left = row[0], F(1e30)
            row[0] = left
            for j in range(len(b)):
                above = row[j + 1]
                row[j + 1] = left = abs(b[j] - sample) + min(left, min(above, diagonal))
                diagonal = above
        return row[1:]

    last, _ = tw.iterate(n, step, tw.compute(n + 1, lambda j: tw.where(j > 0, np.inf, 0.0)), over=a)
    return tw.Workload([a, b], [last[1:]]), [floats(n), floats(n)], [loops]


def knapsack():
    weight, value = tw.placeholder(200, "int32", name="weight"), tw.placeholder(200, "int32", name="value")

    def step(best, item):
        w, v = item[0][()], item[1][()]
        return tw.compute(5000, lambda c: tw.where(c >= w, tw.maximum(best[c], best[c - w] + v), best[c])), None

    def loops(weight, value):
        best, new = np.zeros(5000, np.int32), np.zeros(5000, np.int32)
        for item in range(len(weight)):
            w, v = weight[item], value[item]
            new[:w] = best[:w]
            target, kept = new[w:], best[w:]
            for c in range(5000 - w):
                target[c] = max(kept[c], np.int32(best[c] + v))
            best, new = new, best
        return best

    best, _ = tw.iterate(200, step, tw.compute(5000, lambda c: (0 * c).astype("int32")), over=(weight, value))
    return tw.Workload([weight, value], [best]), list(RANDOM.integers(1, 100, (2, 200), "int32")), [loops]


def viterbi():
    emit, move = tw.placeholder((1000, 32), name="emit"), tw.placeholder((32, 32), name="move")

    def step(score, e):
        k = tw.reduce_axis(32)
        new = tw.compute(32, lambda j: tw.max(score[k] + move[k, j], k) + e[j])
        return new, tw.compute(32, lambda j: tw.argmax(score[k] + move[k, j], k))

    def loops(emit, move):
        score, best, back = np.zeros(32, F), np.empty(32, F), np.empty(emit.shape, np.int64)
        for t in range(len(emit)):
            best[:] = -1e30
            row = back[t]
            for k in range(len(move)):
                for j in range(len(move)):
                    each = score[k] + move[k, j]
                    if each > best[j]:
                        best[j], row[j] = each, k
            for j in range(len(move)):
                score[j] = best[j] + emit[t, j]
        return back

    _, back = tw.iterate(1000, step, tw.compute(32, lambda j: 0.0), over=emit)
    return tw.Workload([emit, move], [back]), [floats(1000, 32), floats(32, 32)], [loops]


def floyd_warshall(size=256):
    d = tw.placeholder((size, size), name="d")

    def step(d, k):
        return tw.compute((size, size), lambda i, j: tw.minimum(d[i, j], d[i, k[()]] + d[k[()], j])), None

    def loops(d):
        d = d.copy()
        for k in range(len(d)):
            via = d[k].copy()
            for i in prange(len(d)):
                row, first = d[i], d[i, k]
                for j in range(len(row)):
                    row[j] = min(row[j], first + via[j])
        return d

    return (
        tw.Workload([d], [tw.iterate(size, step, d, over=tw.compute(size, lambda t: t))[0]]),
        [floats(size, size) + 1],
        [loops],
    )


def segment_sum():
    labels, rows = tw.placeholder(50_000, "int32", name="labels"), tw.placeholder((50_000, 32), name="rows")

    def loops(labels, rows):
        totals = np.zeros((PARTS, 1000, 32), F)
        for part in prange(PARTS):
            for i in range(part * len(rows) // PARTS, (part + 1) * len(rows) // PARTS):
                total, row = totals[part, labels[i]], rows[i]
                for j in range(len(row)):
                    total[j] += row[j]
        return totals.sum(0)

    inputs = [RANDOM.integers(1000, size=50_000, dtype="int32"), floats(*rows.shape)]
    return tw.Workload([labels, rows], [tw.scatter((1000, 32), labels, rows)]), inputs, [loops]


def weighted_counts():
    labels, weights = tw.placeholder(1 << 20, "int32", name="labels"), tw.placeholder(1 << 20, name="weights")

    def loops(labels, weights):
        totals = np.zeros(10_000, F)
        for i in range(len(labels)):
            totals[np.uint32(labels[i])] += weights[i]
        return totals

    inputs = [RANDOM.integers(10_000, size=1 << 20, dtype="int32"), floats(1 << 20)]
    return tw.Workload([labels, weights], [tw.scatter((10_000,), labels, weights)]), inputs, [loops]


def scatter_max():
    labels, values = tw.placeholder(1 << 20, "int32", name="labels"), tw.placeholder(1 << 20, name="values")

    def loops(labels, values):
        peaks = np.full(4096, -np.inf, F)
        for i in range(len(labels)):
            at = np.uint32(labels[i])
            peaks[at] = max(peaks[at], values[i])
        return peaks

    inputs = [RANDOM.integers(4096, size=1 << 20, dtype="int32"), floats(1 << 20)]
    return tw.Workload([labels, values], [tw.scatter((4096,), labels, values, "max")]), inputs, [loops]


def histogram_2d():
    x, y = tw.placeholder(1 << 20, name="x"), tw.placeholder(1 << 20, name="y")
    bins = [tw.minimum(tw.maximum((v + 1) * 32, 0), 63).astype("int32") for v in (x, y)]

    def loops(x, y):
        counts = np.zeros((64, 64), np.int64)
        for i in range(len(x)):
            a, b = (x[i] + F(1)) * F(32), (y[i] + F(1)) * F(32)
            counts[np.uint32(min(max(a, F(0)), F(63))), np.uint32(min(max(b, F(0)), F(63)))] += 1
        return counts

    return tw.Workload([x, y], [tw.scatter((64, 64), tuple(bins), 1)]), [floats(1 << 20), floats(1 << 20)], [loops]


def compaction(n=1 << 19):
    x = tw.placeholder(n, name="x")
    count = tw.scan(n, lambda prev, i: prev + (x[i] > 0).astype("int32"))
    place = tw.compute(n, lambda i: tw.where(x[i] > 0, count[i] - 1, n))

    def loops(x):
        out, at = np.zeros(len(x) + 1, F), 0
        for i in range(len(x)):
            out[at] = x[i]
            at += x[i] > 0
        out[at] = 0
        return out[:-1]

    return tw.Workload([x], [tw.scatter((n + 1,), place, x, "set")[:n]]), [floats(n)], [loops]


def life(size=512):
    def step(g):
        def cell(i, j):
            around = sum(g[(i + a) % size, (j + b) % size] for a in (-1, 0, 1) for b in (-1, 0, 1) if a or b)
            return ((around == 3) | ((around == 2) & (g[i, j] == 1))).astype("uint8")

        return tw.compute((size, size), cell)

    def loops(g):
        g, new, n = g.copy(), np.empty_like(g), len(g)
        for _ in range(20):
            for i in prange(n):
                a, b, c, out = g[i - 1], g[i], g[(i + 1) % n], new[i]
                for j in range(n - 2):
                    s = np.uint8(a[j] + a[j + 1] + a[j + 2] + b[j] + b[j + 2] + c[j] + c[j + 1] + c[j + 2])
                    out[j + 1] = np.uint8(s | b[j + 1]) == np.uint8(3)
                for j in (0, n - 1):
                    w, e = j - 1, (j + 1) % n
                    out[j] = (a[w] + a[j] + a[e] + b[w] + b[e] + c[w] + c[j] + c[e]) | b[j] == 3
            g, new = new, g
        return g

    g = tw.placeholder((size, size), "uint8", name="g")
    return tw.Workload([g], [tw.iterate(20, step, g)]), [RANDOM.integers(2, size=g.shape, dtype="uint8")], [loops]


def heat_3d(n=64):
    def step(u):
        def cell(i, j, k):
            inside = (i > 0) & (i < n - 1) & (j > 0) & (j < n - 1) & (k > 0) & (k < n - 1)
            around = u[i - 1, j, k] + u[i + 1, j, k] + u[i, j - 1, k] + u[i, j + 1, k] + u[i, j, k - 1] + u[i, j, k + 1]
            return tw.where(inside, 0.4 * u[i, j, k] + 0.1 * around, u[i, j, k])

        return tw.compute((n, n, n), cell)

    def loops(u):
        u, new, n = u.copy(), u.copy(), len(u)
        for _ in range(20):
            for i in prange(1, n - 1):
                for j in range(1, n - 1):
                    a, b, c, d, row, out = u[i - 1, j], u[i + 1, j], u[i, j - 1], u[i, j + 1], u[i, j], new[i, j]
                    for k in range(n - 2):
                        out[k + 1] = F(0.4) * row[k + 1] + F(0.1) * (
                            a[k + 1] + b[k + 1] + c[k + 1] + d[k + 1] + row[k] + row[k + 2]
                        )
            u, new = new, u
        return u

    u = tw.placeholder((n, n, n), name="u")
    return tw.Workload([u], [tw.iterate(20, step, u)]), [floats(n, n, n)], [loops]


def jacobi(n=1000):
    def step(u):
        def cell(i, j):
            inside = (i > 0) & (i < n - 1) & (j > 0) & (j < n - 1)
            return tw.where(inside, 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]), u[i, j])

        return tw.compute((n, n), cell)

    def loops(u):
        u, new, n = u.copy(), u.copy(), len(u)
        for _ in range(10):
            for i in prange(1, n - 1):
                a, row, b, out = u[i - 1], u[i], u[i + 1], new[i]
                for j in range(n - 2):
                    out[j + 1] = F(0.25) * (a[j + 1] + b[j + 1] + row[j] + row[j + 2])
            u, new = new, u
        return u

    u = tw.placeholder((n, n), name="u")
    return tw.Workload([u], [tw.iterate(10, step, u)]), [floats(n, n)], [loops]


def mandelbrot(n=256):
    def step(x, y, count):
        alive = tw.compute((n, n), lambda i, j: x[i, j] * x[i, j] + y[i, j] * y[i, j] < 4)
        nx = tw.compute(
            (n, n), lambda i, j: tw.where(alive[i, j], x[i, j] * x[i, j] - y[i, j] * y[i, j] + re[i, j], x[i, j])
        )
        ny = tw.compute((n, n), lambda i, j: tw.where(alive[i, j], 2 * x[i, j] * y[i, j] + im[i, j], y[i, j]))
        return nx, ny, count + alive.astype("int32")

    def loops(re, im):
        counts = np.empty(re.shape, np.int32)
        for i in prange(len(re)):
            for j in range(re.shape[1]):
                x, y, count = re[i, j], im[i, j], 0
                while count < 50 and x * x + y * y < 4:
                    x, y, count = x * x - y * y + re[i, j], F(2) * x * y + im[i, j], count + 1
                counts[i, j] = count
        return counts

    re, im = tw.placeholder((n, n), name="re"), tw.placeholder((n, n), name="im")
    counts = tw.iterate(50, step, (re, im, tw.compute((n, n), lambda i, j: (0 * i).astype("int32"))))[2]
    return (
        tw.Workload([re, im], [counts]),
        [np.ascontiguousarray(v, F) for v in np.meshgrid(np.linspace(-2, 1, n), np.linspace(-1, 1, n))],
        [loops],
    )


def lstm(steps=100, size=128):
    xs, w, u = (
        tw.placeholder((steps, size), name="xs"),
        tw.placeholder((size, 4 * size), name="w"),
        tw.placeholder((size, 4 * size), name="u"),
    )
    zero = tw.compute(size, lambda j: 0.0)

    def step(state, x):
        h, c = state
        z = x @ w + h @ u
        i, f, o = (1 / (1 + tw.exp(-z[n * size : (n + 1) * size])) for n in range(3))
        c = f * c + i * tw.tanh(z[3 * size :])
        h = o * tw.tanh(c)
        return (h, c), h

    def loops(xs, w, u):
        n = xs.shape[1]
        out, h, c, z = np.empty_like(xs), np.zeros(n, F), np.zeros(n, F), np.empty(4 * n, F)
        for t in range(len(xs)):
            z[:] = 0
            for k in range(n):
                a, b = xs[t, k], h[k]
                for j in range(4 * n):
                    z[j] += a * w[k, j] + b * u[k, j]
            for j in range(n):
                i, f, o = (
                    F(1) / (F(1) + np.exp(-z[j])),
                    F(1) / (F(1) + np.exp(-z[n + j])),
                    F(1) / (F(1) + np.exp(-z[2 * n + j])),
                )
                c[j] = f * c[j] + i * np.tanh(z[3 * n + j])
                out[t, j] = h[j] = o * np.tanh(c[j])
        return out

    return (
        tw.Workload([xs, w, u], [tw.iterate(steps, step, (zero, zero), over=xs)[1]]),
        [floats(steps, size), floats(size, 4 * size) / 10, floats(size, 4 * size) / 10],
        [loops],
    )


def banded_product(n=4096, half=16):
    band, x = tw.placeholder((n, 2 * half + 1), name="band"), tw.placeholder(n, name="x")

    def row(i):
        k = tw.reduce_axis((tw.maximum(i - half, 0), tw.minimum(i + half + 1, n)))
        return tw.sum(band[i, k - i + half] * x[k], k)

    def loops(band, x):
        y, half = np.empty_like(x), band.shape[1] // 2
        for i in prange(len(x)):
            lo, hi, total = max(i - half, 0), min(i + half + 1, len(x)), F(0)
            a, b = band[i, lo - i + half :], x[lo:hi]
            for k in range(len(b)):
                total += a[k] * b[k]
            y[i] = total
        return y

    return tw.Workload([band, x], [tw.compute(n, row)]), [floats(*band.shape), floats(n)], [loops]


def sparse_times_dense(size=10_000, width=64):
    offsets = np.append(0, RANDOM.integers(4, 29, size).cumsum()).astype("int32")
    start, column = (
        tw.placeholder(size + 1, "int32", name="start"),
        tw.placeholder(int(offsets[-1]), "int32", name="column"),
    )
    value, x = tw.placeholder(column.shape, name="value"), tw.placeholder((size, width), name="x")

    def element(i, j):
        k = tw.reduce_axis((start[i], start[i + 1]))
        return tw.sum(value[k] * x[column[k], j], k)

    def loops(start, column, value, x):
        y = np.zeros_like(x)
        for i in prange(len(y)):
            row = y[i]
            for k in range(start[i], start[i + 1]):
                factor, source = value[k], x[column[k]]
                for j in range(len(row)):
                    row[j] += factor * source[j]
        return y

    inputs = [
        offsets,
        RANDOM.integers(size, size=column.shape, dtype="int32"),
        floats(*value.shape),
        floats(size, width),
    ]
    return tw.Workload([start, column, value, x], [tw.compute(x.shape, element)]), inputs, [loops]


def demosaic(h=1024, w=1024):
    raw = tw.placeholder((h + 2, w + 2), "uint8", name="raw")

    def pixel(y, x, c):
        def at(dy, dx):
            return raw[y + 1 + dy, x + 1 + dx].astype("uint16")

        own, across, down = at(0, 0), (at(0, -1) + at(0, 1)) >> 1, (at(-1, 0) + at(1, 0)) >> 1
        plus, cross = (
            (at(0, -1) + at(0, 1) + at(-1, 0) + at(1, 0)) >> 2,
            (at(-1, -1) + at(-1, 1) + at(1, -1) + at(1, 1)) >> 2,
        )
        top, left = y % 2 == 0, x % 2 == 0
        red = tw.where(top, tw.where(left, own, across), tw.where(left, down, cross))
        green = tw.where((x + y) % 2 == 0, plus, own)
        blue = tw.where(top, tw.where(left, cross, down), tw.where(left, across, own))
        return tw.where(c == 0, red, tw.where(c == 1, green, blue)).astype("uint8")

    def loops(raw):
        h, w = raw.shape[0] - 2, raw.shape[1] - 2
        rgb = np.empty((h, w, 3), np.uint8)
        for y in prange(h):
            a, b, c, out = raw[y], raw[y + 1], raw[y + 2], rgb[y]
            for x in range(w):
                own, h2, v2 = np.uint16(b[x + 1]), np.uint16(b[x] + b[x + 2]), np.uint16(a[x + 1] + c[x + 1])
                cross = np.uint16(np.uint16(a[x] + a[x + 2] + c[x] + c[x + 2]) >> 2)
                across, down, plus, left = (
                    np.uint16(h2 >> 1),
                    np.uint16(v2 >> 1),
                    np.uint16(np.uint16(h2 + v2) >> 2),
                    x & 1 == 0,
                )
                if y & 1 == 0:
                    out[x, 0], out[x, 1], out[x, 2] = (
                        own if left else across,
                        plus if left else own,
                        cross if left else down,
                    )
                else:
                    out[x, 0], out[x, 1], out[x, 2] = (
                        down if left else cross,
                        own if left else plus,
                        across if left else own,
                    )
        return rgb

    return (
        tw.Workload([raw], [tw.compute((h, w, 3), pixel)]),
        [RANDOM.integers(256, size=raw.shape, dtype="uint8")],
        [loops],
    )


MORE = (
    running_maximum,
    discounted_returns,
    segmented_sum,
    biquad,
    edit_distance,
    time_warping,
    knapsack,
    viterbi,
    floyd_warshall,
    segment_sum,
    weighted_counts,
    scatter_max,
    histogram_2d,
    compaction,
    life,
    heat_3d,
    jacobi,
    mandelbrot,
    lstm,
    banded_product,
    sparse_times_dense,
    demosaic,
)
