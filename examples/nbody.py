"""The gravitational acceleration of each of n bodies: a sum over all pairs, whose n × n terms need never be stored.

tilewright tune examples/nbody.py:nbody
"""

import numpy as np

import tilewright as tw

SOFTENING = 0.01


def nbody(n=2048):
    position, mass = tw.placeholder((3, n), name="position"), tw.placeholder(n, name="mass")

    def strength(i, j):
        squared = sum(((position[d, j] - position[d, i]) ** 2 for d in range(3)), SOFTENING)
        return mass[j] / (squared * tw.sqrt(squared))

    pull = tw.compute((n, n), strength, "pull")
    j = tw.reduce_axis(n, "j")
    acceleration = tw.compute(
        (3, n), lambda d, i: tw.sum(pull[i, j] * (position[d, j] - position[d, i]), j), "acceleration"
    )
    return tw.Workload([position, mass], [acceleration], "nbody")


def with_numpy(position, mass):
    offset = position[:, None, :] - position[:, :, None]
    squared = np.einsum("dij,dij->ij", offset, offset) + SOFTENING
    return np.einsum("ij,dij->di", mass / (squared * np.sqrt(squared)), offset)


def with_loops(position, mass):
    x, y, z = position[0], position[1], position[2]
    acceleration = np.empty_like(position)
    for i in range(len(mass)):
        ax = ay = az = np.float32(0)
        for j in range(len(mass)):
            dx, dy, dz = x[j] - x[i], y[j] - y[i], z[j] - z[i]
            squared = np.float32(SOFTENING) + dx * dx + dy * dy + dz * dz
            pull = mass[j] / (squared * np.sqrt(squared))
            ax, ay, az = ax + pull * dx, ay + pull * dy, az + pull * dz
        acceleration[0, i], acceleration[1, i], acceleration[2, i] = ax, ay, az
    return acceleration
