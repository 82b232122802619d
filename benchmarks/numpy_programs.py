"""Plain NumPy programs, of the kinds in NPBench and in Halide's applications.

Each comes with a function that makes its arguments. That takes `size`, which picks one of a large and a small number.
"""

from itertools import pairwise

import numpy as np

PROGRAMS = {}


def program(arguments):
    def register(function):
        PROGRAMS[function.__name__] = function, arguments
        return function

    return register


def arguments_of(name, small=False):
    return PROGRAMS[name][1](lambda large, little: little if small else large, np.random.default_rng(0))


def _squares(count, large):
    return lambda size, rng: [rng.random((size(large, 13),) * 2) for _ in range(count)]


def _definite(size, rng):
    n = size(400, 13)
    a = rng.random((n, n))
    return [a @ a.T + n * np.eye(n)]


def _matrix_and_vectors(count, large=2000):
    return lambda size, rng: [rng.random((n := size(large, 13), n)), *(rng.random(n) for _ in range(count))]


def _image(size, rng):
    return [rng.random((size(1536, 21), size(2560, 35)), np.float32)]


# Stencils


@program(lambda size, rng: [size(1000, 9), rng.random(n := size(16000, 37)), rng.random(n)])
def jacobi_1d(steps, a, b):
    for _ in range(steps):
        b[1:-1] = (a[:-2] + a[1:-1] + a[2:]) * 0.33333
        a[1:-1] = (b[:-2] + b[1:-1] + b[2:]) * 0.33333


@program(lambda size, rng: [size(50, 7), *_squares(2, 350)(size, rng)])
def jacobi_2d(steps, a, b):
    for _ in range(steps):
        b[1:-1, 1:-1] = 0.2 * (a[1:-1, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:] + a[2:, 1:-1] + a[:-2, 1:-1])
        a[1:-1, 1:-1] = 0.2 * (b[1:-1, 1:-1] + b[1:-1, :-2] + b[1:-1, 2:] + b[2:, 1:-1] + b[:-2, 1:-1])


def _heated(u):
    centre = u[1:-1, 1:-1, 1:-1]
    along = u[2:, 1:-1, 1:-1] - 2.0 * centre + u[:-2, 1:-1, 1:-1]
    across = u[1:-1, 2:, 1:-1] - 2.0 * centre + u[1:-1, :-2, 1:-1]
    up = u[1:-1, 1:-1, 2:] - 2.0 * centre + u[1:-1, 1:-1, :-2]
    return 0.125 * along + 0.125 * across + 0.125 * up + centre


@program(lambda size, rng: [size(40, 7), rng.random((size(40, 9),) * 3), rng.random((size(40, 9),) * 3)])
def heat_3d(steps, u, v):
    for _ in range(steps):
        v[1:-1, 1:-1, 1:-1] = _heated(u)
        u[1:-1, 1:-1, 1:-1] = _heated(v)


@program(lambda size, rng: [*_squares(3, 400)(size, rng), rng.random(size(60, 7))])
def fdtd_2d(ex, ey, hz, source):
    for t in range(len(source)):
        ey[0, :] = source[t]
        ey[1:, :] -= 0.5 * (hz[1:, :] - hz[:-1, :])
        ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
        hz[:-1, :-1] -= 0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])


@program(lambda size, rng: [size(8, 6), *_squares(1, 120)(size, rng)])
def seidel_2d(steps, a):
    n = len(a)
    for _ in range(steps):
        for i in range(1, n - 1):
            a[i, 1:-1] += a[i - 1, :-2] + a[i - 1, 1:-1] + a[i - 1, 2:] + a[i, 2:]
            a[i, 1:-1] += a[i + 1, :-2] + a[i + 1, 1:-1] + a[i + 1, 2:]
            for j in range(1, n - 1):
                a[i, j] += a[i, j - 1]
                a[i, j] /= 9.0


def _fields(size, rng):
    n, k = size(128, 7), size(80, 9)
    return [rng.random((n + 4, n + 4, k)), np.zeros((n, n, k)), rng.random((n, n, k))]


@program(_fields)
def hdiff(field, out, coefficient):
    lap = 4.0 * field[1:-1, 1:-1] - (field[2:, 1:-1] + field[:-2, 1:-1] + field[1:-1, 2:] + field[1:-1, :-2])
    flux = lap[1:, 1:-1] - lap[:-1, 1:-1]
    fx = np.where(flux * (field[2:-1, 2:-2] - field[1:-2, 2:-2]) > 0, 0, flux)
    flux = lap[1:-1, 1:] - lap[1:-1, :-1]
    fy = np.where(flux * (field[2:-2, 2:-1] - field[2:-2, 1:-2]) > 0, 0, flux)
    out[...] = field[2:-2, 2:-2] - coefficient * (fx[1:] - fx[:-1] + fy[:, 1:] - fy[:, :-1])


@program(lambda size, rng: [*(rng.random((size(112, 5), size(112, 6), size(80, 9))) for _ in range(3)), 3.0])
def vadv(tendency, u, w, rate):
    """Implicit vertical advection: a tridiagonal system in each column."""
    levels = u.shape[2]
    c, d = np.empty_like(u), np.empty_like(u)
    c[:, :, 0] = 0.25 * w[:, :, 1] / (rate - 0.25 * w[:, :, 1])
    d[:, :, 0] = (rate * u[:, :, 0] + tendency[:, :, 0]) / (rate - 0.25 * w[:, :, 1])
    for k in range(1, levels - 1):
        below, above = -0.25 * w[:, :, k], 0.25 * w[:, :, k + 1]
        correction = -below * (u[:, :, k - 1] - u[:, :, k]) - above * (u[:, :, k + 1] - u[:, :, k])
        inverse = 1.0 / (rate - below - above - c[:, :, k - 1] * below)
        c[:, :, k] = above * inverse
        d[:, :, k] = (rate * u[:, :, k] + tendency[:, :, k] + correction - d[:, :, k - 1] * below) * inverse
    x = d[:, :, levels - 2].copy()
    for k in range(levels - 3, -1, -1):
        x[:] = d[:, :, k] - c[:, :, k] * x
        tendency[:, :, k] = rate * (x - u[:, :, k])


def _pressure(p, b, dx, dy, sweeps):
    for _ in range(sweeps):
        old = p.copy()
        sides = (old[1:-1, 2:] + old[1:-1, :-2]) * dy**2 + (old[2:, 1:-1] + old[:-2, 1:-1]) * dx**2
        p[1:-1, 1:-1] = sides / (2 * (dx**2 + dy**2)) - dx**2 * dy**2 / (2 * (dx**2 + dy**2)) * b[1:-1, 1:-1]
        p[:, -1] = p[:, -2]
        p[0, :] = p[1, :]
        p[:, 0] = p[:, 1]
        p[-1, :] = 0


def _carried(f, u, v, dt, dx, dy, nu):
    centre = f[1:-1, 1:-1]
    advected = u[1:-1, 1:-1] * dt / dx * (centre - f[1:-1, :-2]) + v[1:-1, 1:-1] * dt / dy * (centre - f[:-2, 1:-1])
    diffused = dt / dx**2 * (f[1:-1, 2:] - 2 * centre + f[1:-1, :-2])
    return centre - advected + nu * (diffused + dt / dy**2 * (f[2:, 1:-1] - 2 * centre + f[:-2, 1:-1]))


@program(
    lambda size, rng: [size(25, 6), size(20, 5), *np.zeros((3, size(121, 11), size(121, 11))), 1e-4, 1 / 60, 1 / 60]
)
def cavity_flow(steps, sweeps, u, v, p, dt, dx, dy, rho=1.0, nu=0.1):
    b = np.zeros_like(p)
    for _ in range(steps):
        un, vn = u.copy(), v.copy()
        ux, uy = (u[1:-1, 2:] - u[1:-1, :-2]) / (2 * dx), (u[2:, 1:-1] - u[:-2, 1:-1]) / (2 * dy)
        vx, vy = (v[1:-1, 2:] - v[1:-1, :-2]) / (2 * dx), (v[2:, 1:-1] - v[:-2, 1:-1]) / (2 * dy)
        b[1:-1, 1:-1] = rho * ((ux + vy) / dt - ux**2 - 2 * uy * vx - vy**2)
        _pressure(p, b, dx, dy, sweeps)
        u[1:-1, 1:-1] = _carried(un, un, vn, dt, dx, dy, nu) - dt / (2 * rho * dx) * (p[1:-1, 2:] - p[1:-1, :-2])
        v[1:-1, 1:-1] = _carried(vn, un, vn, dt, dx, dy, nu) - dt / (2 * rho * dy) * (p[2:, 1:-1] - p[:-2, 1:-1])
        u[0, :] = u[:, 0] = u[:, -1] = 0
        u[-1, :] = 1
        v[0, :] = v[-1, :] = v[:, 0] = v[:, -1] = 0


# Linear algebra


@program(lambda size, rng: [1.5, 1.2, *_squares(3, 600)(size, rng)])
def gemm(alpha, beta, c, a, b):
    c[:] = alpha * a @ b + beta * c


@program(lambda size, rng: [1.5, 1.2, *_matrix_and_vectors(8)(size, rng)])
def gemver(alpha, beta, a, u1, v1, u2, v2, w, x, y, z):
    a += np.outer(u1, v1) + np.outer(u2, v2)
    x += beta * y @ a + z
    w += alpha * a @ x


@program(_matrix_and_vectors(1))
def atax(a, x):
    return (a @ x) @ a


@program(_matrix_and_vectors(2))
def bicg(a, p, r):
    return r @ a, a @ p


@program(lambda size, rng: [1.5, 1.2, *_squares(2, 1500)(size, rng), rng.random(size(1500, 13))])
def gesummv(alpha, beta, a, b, x):
    return alpha * a @ x + beta * b @ x


@program(lambda size, rng: [1.5, 1.2, *_squares(2, 200)(size, rng)])
def syrk(alpha, beta, c, a):
    for i in range(a.shape[0]):
        c[i, : i + 1] *= beta
        for k in range(a.shape[1]):
            c[i, : i + 1] += alpha * a[i, k] * a[: i + 1, k]


@program(lambda size, rng: [1.5, *_squares(2, 250)(size, rng)])
def trmm(alpha, a, b):
    for i in range(b.shape[0]):
        for j in range(b.shape[1]):
            b[i, j] += np.dot(a[i + 1 :, i], b[i + 1 :, j])
    b *= alpha


@program(_definite)
def cholesky(a):
    for i in range(len(a)):
        for j in range(i):
            a[i, j] -= a[i, :j] @ a[j, :j]
            a[i, j] /= a[j, j]
        a[i, i] = np.sqrt(a[i, i] - a[i, :i] @ a[i, :i])


@program(_definite)
def lu(a):
    n = len(a)
    for i in range(n):
        for j in range(i):
            a[i, j] = (a[i, j] - a[i, :j] @ a[:j, j]) / a[j, j]
        for j in range(i, n):
            a[i, j] -= a[i, :i] @ a[:i, j]


@program(lambda size, rng: [rng.random((n := size(2000, 13), n)) + n * np.eye(n), np.zeros(n), rng.random(n)])
def trisolv(lower, x, b):
    for i in range(len(x)):
        x[i] = (b[i] - lower[i, :i] @ x[:i]) / lower[i, i]


@program(lambda size, rng: [rng.random((size(240, 17), size(200, 11)))])
def gramschmidt(a):
    q, r = np.zeros_like(a), np.zeros((a.shape[1], a.shape[1]))
    for k in range(a.shape[1]):
        r[k, k] = np.sqrt(a[:, k] @ a[:, k])
        q[:, k] = a[:, k] / r[k, k]
        for j in range(k + 1, a.shape[1]):
            r[k, j] = q[:, k] @ a[:, j]
            a[:, j] -= q[:, k] * r[k, j]
    return q, r


@program(lambda size, rng: [rng.random((size(600, 17), size(500, 11)))])
def covariance(data):
    count, m = data.shape
    data = data - data.mean(axis=0)
    cov = np.zeros((m, m))
    for i in range(m):
        cov[i:, i] = cov[i, i:] = data[:, i] @ data[:, i:] / (count - 1.0)
    return cov


@program(lambda size, rng: [rng.integers(1, 999, (size(400, 13),) * 2, np.int32)])
def floyd_warshall(path):
    for k in range(len(path)):
        path[:] = np.minimum(path, np.add.outer(path[:, k], path[k, :]))


def _sparse(size, rng):
    n, count = size(8192, 13), size(262144, 40)
    starts = np.sort(np.r_[0, rng.integers(0, count, n - 1), count]).astype(np.uint32)
    return [starts, rng.integers(0, n, count, np.uint32), rng.random(count), rng.random(n)]


@program(_sparse)
def spmv(starts, columns, values, x):
    y = np.empty(len(starts) - 1, values.dtype)
    for i in range(len(y)):
        y[i] = values[starts[i] : starts[i + 1]] @ x[columns[starts[i] : starts[i + 1]]]
    return y


# Learning


@program(lambda size, rng: [rng.random((size(16, 2), size(16, 3), size(128, 5), size(128, 19)), np.float32)])
def softmax(x):
    powers = np.exp(x - np.max(x, axis=-1, keepdims=True))
    return powers / np.sum(powers, axis=-1, keepdims=True)


def _layers(size, rng):
    widths = [size(784, 9), size(1024, 17), size(512, 11), 10]
    shapes = [shape for pair in pairwise(widths) for shape in (pair, pair[1:])]
    return [rng.random((size(128, 5), widths[0]), np.float32), *(rng.normal(0, 0.05, n).astype("f4") for n in shapes)]


@program(_layers)
def mlp(x, w1, b1, w2, b2, w3, b3):
    x = np.maximum(x @ w1 + b1, 0)
    x = np.maximum(x @ w2 + b2, 0)
    return softmax(x @ w3 + b3)


def _convolved(images, weights):
    k = weights.shape[0]
    n, height, width = images.shape[0], images.shape[1] - k + 1, images.shape[2] - k + 1
    out = np.empty((n, height, width, weights.shape[3]), np.float32)
    for i in range(height):
        for j in range(width):
            out[:, i, j, :] = np.sum(images[:, i : i + k, j : j + k, :, None] * weights[None], axis=(1, 2, 3))
    return out


def _pooled(x):
    out = np.empty((x.shape[0], x.shape[1] // 2, x.shape[2] // 2, x.shape[3]), x.dtype)
    for i in range(x.shape[1] // 2):
        for j in range(x.shape[2] // 2):
            out[:, i, j, :] = np.max(x[:, 2 * i : 2 * i + 2, 2 * j : 2 * j + 2, :], axis=(1, 2))
    return out


def _floats(rng, *shapes):
    return [rng.normal(0, 0.2, shape).astype(np.float32) for shape in shapes]


@program(lambda size, rng: _floats(rng, (size(8, 2), size(32, 9), size(32, 8), 8), (3, 3, 8, 32), 32))
def conv2d(images, weights, bias):
    return _convolved(images, weights) + bias


@program(lambda size, rng: _floats(rng, (size(16, 2), 28, 28, 1), (5, 5, 1, 6), 6, (5, 5, 6, 16), 16, (256, 84), 84))
def lenet(images, w1, b1, w2, b2, w3, b3):
    x = _pooled(np.maximum(_convolved(images, w1) + b1, 0))
    x = _pooled(np.maximum(_convolved(x, w2) + b2, 0))
    return np.maximum(x.reshape(len(x), -1) @ w3 + b3, 0)


@program(lambda size, rng: [rng.random((size(20000, 41), 16)), rng.random((size(32, 5), 16))])
def kmeans_step(points, centres):
    labels = np.argmin(((points[:, None, :] - centres[None]) ** 2).sum(axis=2), axis=1)
    sums = np.zeros_like(centres)
    np.add.at(sums, labels, points)
    return sums / np.maximum(np.bincount(labels, minlength=len(centres)), 1)[:, None]


# Physics and finance


def _acceleration(position, mass, softening):
    x, y, z = position[:, 0:1], position[:, 1:2], position[:, 2:3]
    dx, dy, dz = x.T - x, y.T - y, z.T - z
    inverse = dx**2 + dy**2 + dz**2 + softening**2
    inverse[inverse > 0] = inverse[inverse > 0] ** -1.5
    return np.hstack([(dx * inverse) @ mass, (dy * inverse) @ mass, (dz * inverse) @ mass])


@program(lambda size, rng: [rng.random((n := size(300, 11), 1)), *rng.random((2, n, 3)), size(20, 6), 0.001, 0.1])
def nbody(mass, position, velocity, steps, dt, softening):
    energy = np.empty(steps)
    acceleration = _acceleration(position, mass, softening)
    for step in range(steps):
        velocity += acceleration * dt / 2.0
        position += velocity * dt
        acceleration = _acceleration(position, mass, softening)
        velocity += acceleration * dt / 2.0
        energy[step] = 0.5 * np.sum(mass * velocity**2)
    return energy


@program(lambda size, rng: [-2.0, 0.5, -1.25, 1.25, size(400, 19), size(60, 9)])
def mandelbrot(left, right, bottom, top, n, steps):
    c = np.linspace(left, right, n) + np.linspace(bottom, top, n)[:, None] * 1j
    z, count = np.zeros_like(c), np.zeros(c.shape, np.int64)
    for step in range(steps):
        inside = np.abs(z) < 2.0
        count[inside] = step
        z[inside] = z[inside] ** 2 + c[inside]
    return count


@program(lambda size, rng: list(rng.random((4, size(1_000_000, 37)))))
def arc_distance(theta1, phi1, theta2, phi2):
    h = np.sin((theta2 - theta1) / 2) ** 2 + np.cos(theta1) * np.cos(theta2) * np.sin((phi2 - phi1) / 2) ** 2
    return 2 * np.arctan2(np.sqrt(h), np.sqrt(1 - h))


@program(lambda size, rng: [*rng.random((2, size(1_000_000, 301))), size(1000, 7)])
def azimint_hist(data, radius, bins):
    return np.histogram(radius, bins, weights=data)[0] / np.histogram(radius, bins)[0]


@program(lambda size, rng: [*rng.random((2, size(40_000, 301))), size(200, 7)])
def azimint_naive(data, radius, bins):
    largest, means = radius.max(), np.zeros(bins)
    for i in range(bins):
        means[i] = data[np.logical_and(largest * i / bins <= radius, radius < largest * (i + 1) / bins)].mean()
    return means


@program(_squares(1, 2000))
def go_fast(a):
    trace = 0.0
    for i in range(a.shape[0]):
        trace += np.tanh(a[i, i])
    return a + trace


@program(lambda size, rng: [*rng.integers(0, 1000, (2, size(2000, 13), size(2000, 11))), *np.array([4, 3, 9])])
def compute(first, second, a, b, c):
    return np.clip(first, 2, 10) * a + second * b + c


def _normal_cdf(d):
    k = 1.0 / (1.0 + 0.2316419 * np.abs(d))
    series = k * (0.31938153 + k * (-0.356563782 + k * (1.781477937 + k * (-1.821255978 + k * 1.330274429))))
    tail = 0.3989422804014327 * np.exp(-0.5 * d * d) * series
    return np.where(d > 0, 1.0 - tail, tail)


@program(lambda size, rng: [*rng.uniform(1, 30, (3, size(1_000_000, 37))), 0.02, 0.3])
def black_scholes(price, strike, years, rate, volatility):
    spread = volatility * np.sqrt(years)
    d1 = (np.log(price / strike) + (rate + 0.5 * volatility**2) * years) / spread
    discounted = strike * np.exp(-rate * years)
    call = price * _normal_cdf(d1) - discounted * _normal_cdf(d1 - spread)
    return call, call - price + discounted


# Images


@program(lambda size, rng: [rng.integers(0, 4096, (size(1536, 21), size(2560, 35)), np.uint16)])
def blur(image):
    across = (image[:, :-2] + image[:, 1:-1] + image[:, 2:]) // 3
    return (across[:-2] + across[1:-1] + across[2:]) // 3


def _box(x):
    rows = x[:-2] + x[1:-1] + x[2:]
    return rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]


@program(_image)
def harris(g):
    gx = (g[:-2, 2:] - g[:-2, :-2] + 2 * (g[1:-1, 2:] - g[1:-1, :-2]) + g[2:, 2:] - g[2:, :-2]) * (1 / 12)
    gy = (g[2:, :-2] - g[:-2, :-2] + 2 * (g[2:, 1:-1] - g[:-2, 1:-1]) + g[2:, 2:] - g[:-2, 2:]) * (1 / 12)
    xx, yy, xy = _box(gx * gx), _box(gy * gy), _box(gx * gy)
    return xx * yy - xy * xy - 0.04 * (xx + yy) ** 2


@program(lambda size, rng: [rng.random((3, size(1024, 21), size(1536, 35)), np.float32) + np.float32(0.1)])
def unsharp(image):
    taps = np.exp(-(np.arange(-3, 4) ** 2) / 4.5).astype(np.float32)
    taps /= taps.sum()
    gray = 0.299 * image[0] + 0.587 * image[1] + 0.114 * image[2]
    height, width = gray.shape
    padded = np.pad(gray, 3, mode="edge")
    down = sum(weight * padded[k : k + height] for k, weight in enumerate(taps))
    blurred = sum(weight * down[:, k : k + width] for k, weight in enumerate(taps))
    return image * ((2 * gray - blurred) / gray)


@program(lambda size, rng: [rng.binomial(255, 0.4, (size(1536, 21), size(2560, 35))).astype(np.uint8)])
def equalize(image):
    cdf = np.cumsum(np.bincount(image.ravel(), minlength=256))
    return (cdf * (255 / image.size)).astype(np.uint8)[image]


@program(lambda size, rng: [*_image(size, rng), 0.1])
def iir_blur(image, alpha):
    out = image.copy()
    for _ in range(2):
        for y in range(1, len(out)):
            out[y] = (1 - alpha) * out[y - 1] + alpha * out[y]
        for y in range(len(out) - 2, -1, -1):
            out[y] = (1 - alpha) * out[y + 1] + alpha * out[y]
        out = out.T
    return out
