"""One doubling step of all-pairs shortest paths: a matrix product over (min, +), which no BLAS offers.

tilewright tune examples/shortest_paths.py:shortest_paths
"""

import numpy as np

import tilewright as tw


def shortest_paths(nodes=384):
    distance = tw.placeholder((nodes, nodes), name="distance")
    via = tw.reduce_axis(nodes, "via")
    shorter = tw.compute((nodes, nodes), lambda i, j: tw.min(distance[i, via] + distance[via, j], via), "shorter")
    return tw.Workload([distance], [shorter], "shortest_paths")


def with_numpy(distance):
    """A row at a time, which keeps the temporary in the cache."""
    return np.stack([(row[:, None] + distance).min(axis=0) for row in distance])


def with_loops(distance):
    nodes = len(distance)
    shorter = np.full((nodes, nodes), np.inf, np.float32)
    for i in range(nodes):
        for via in range(nodes):
            first_leg = distance[i, via]
            for j in range(nodes):
                shorter[i, j] = min(shorter[i, j], first_leg + distance[via, j])
    return shorter
