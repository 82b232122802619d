"""One small workload of each kind that the rules treat differently, at extents that leave remainders."""

import tilewright as tw
from tilewright.kernels.backends.derive import derive


def winograd_schedule(workload, target, threads):
    """The default, but for that one decision."""
    return derive(workload, target, threads, lambda c: 4 if c.name.endswith("winograd") else c.default, rewrites=True)


def stencil():
    X = tw.placeholder((19, 37), name="X")

    def at(i, j):
        return X[tw.minimum(tw.maximum(i, 0), 18), tw.minimum(tw.maximum(j, 0), 36)]

    blur = tw.compute(X.shape, lambda i, j: at(i, j - 1) + 2 * at(i, j) + at(i, j + 1), name="blur")
    edge = tw.compute((17, 37), lambda i, j: blur[i + 2, j] - blur[i, j], name="edge")
    return tw.Workload([X], [edge])


def quantized_matmul():
    A, B = tw.placeholder((13, 35), "uint8", name="A"), tw.placeholder((35, 21), "int8", name="B")
    k = tw.reduce_axis(35)
    C = tw.compute((13, 21), lambda i, j: tw.sum(A[i, k].astype("int32") * B[k, j].astype("int32"), axis=k), name="C")
    return tw.Workload([A, B], [C])


def byte_maximum():
    X, k = tw.placeholder((7, 83), "uint8", name="X"), tw.reduce_axis(83)
    return tw.Workload([X], [tw.compute((7,), lambda i: tw.max(X[i, k] // 3, axis=k), name="top")])


def embedding():
    table, rows = tw.placeholder((11, 27), "int64", name="table"), tw.placeholder((9,), "int32", name="rows")
    return tw.Workload([table, rows], [tw.compute((9, 27), lambda i, j: table[rows[i], j] * 3 + j, name="found")])


def elementary_functions():
    X = tw.placeholder((67,), "float64", name="X")

    def mixture(i):
        return tw.sin(X[i]) + tw.cos(X[i]) * tw.tanh(X[i]) + tw.log(X[i] * X[i] + 1) + (tw.abs(X[i]) + 1) ** X[i]

    return tw.Workload([X], [tw.compute(X.shape, mixture, name="Y")])


def loops():
    X, at = tw.placeholder((19, 21), name="X"), tw.placeholder((19,), "int32", name="at")

    def step(u):
        decayed = tw.scan(X.shape, lambda prev, i, j: prev * 0.5 + u[i, j], reverse=True)
        return tw.scan(X.shape, lambda prev, i, j: prev + decayed[i, j] / 16)

    return tw.Workload([X, at], [tw.scatter((5, 21), at, tw.iterate(3, step, X))])


_SPECS = {
    "matmul": "matmul:m=23,n=70,k=29",
    "matmul_float64": "matmul:m=9,n=19,k=33,dtype=float64",
    "dense_gelu": "dense:m=7,n=21,k=18,activation=gelu",
    "conv2d": "conv2d:n=1,c=3,h=9,w=19,f=7,kernel=3,pad=1",
    "strided_conv2d": "conv2d_bn_relu:n=2,c=2,h=13,w=21,f=5,kernel=3,stride=2,pad=1",
    "depthwise": "conv2d:n=1,c=4,h=7,w=22,f=4,kernel=3,pad=1,groups=4",
    "attention": "attention:heads=2,seq=19,dim=12",
    "softmax": "softmax:rows=5,cols=77",
    "layer_norm": "layer_norm:rows=6,cols=45",
    "transpose": "transpose:rows=35,cols=21",
}
WORKLOADS = {name: tw.workload(spec) for name, spec in _SPECS.items()}
WORKLOADS |= {
    make.__name__: make() for make in (stencil, quantized_matmul, byte_maximum, embedding, elementary_functions, loops)
}
