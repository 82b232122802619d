"""Message passing on a graph: each node keeps the largest weighted difference from its neighbours. A gather.

The number of nodes is symbolic, so one kernel serves every graph; it is tuned at the example size.

    tilewright tune examples/neighbours.py:neighbours
"""

import numpy as np

import tilewright as tw


def neighbours(nodes=8192, degree=16, channels=64):
    n = tw.var("n")
    features = tw.placeholder((n, channels), name="features")
    edges, weights = tw.placeholder((n, degree), "int32", "edges"), tw.placeholder((n, degree), name="weights")
    e = tw.reduce_axis(degree, "e")
    message = tw.compute(
        (n, channels), lambda i, c: tw.max(weights[i, e] * (features[edges[i, e], c] - features[i, c]), e), "message"
    )
    return tw.Workload([features, edges, weights], [message], "neighbours", sizes={n: nodes})


def with_numpy(features, edges, weights):
    return (weights[:, :, None] * (features[edges] - features[:, None, :])).max(axis=1)


def with_loops(features, edges, weights):
    message = np.full(features.shape, -np.inf, np.float32)
    for i in range(len(features)):
        for e in range(edges.shape[1]):
            weight, other = weights[i, e], features[edges[i, e]]
            for c in range(features.shape[1]):
                message[i, c] = max(message[i, c], weight * (other[c] - features[i, c]))
    return message
