"""The workloads that the benchmarks share."""

import random

SUITE = (
    "matmul:m=32,n=32,k=32",
    "matmul:m=128,n=128,k=128",
    "matmul:m=512,n=512,k=512",
    "matmul:m=1024,n=1024,k=1024",
    "matmul:m=127,n=509,k=251",
    "dense:m=128,n=3072,k=768,activation=gelu",
    "batch_matmul:b=12,m=128,n=128,k=64",
    "conv2d_bn_relu:n=1,c=3,h=224,w=224,f=64,kernel=7,stride=2,pad=3",
    "conv2d:n=1,c=64,h=56,w=56,f=64,kernel=3,pad=1",
    "conv2d:n=1,c=128,h=56,w=56,f=128,kernel=3,pad=1,groups=128",
    "softmax:rows=1024,cols=4096",
    "layer_norm:rows=512,cols=768",
    "row_sum:rows=1024,cols=4096",
    "attention:heads=12,seq=128,dim=64",
)
_CONVOLUTIONS = (  # the side of the image, channels, features, the side of the filter, and the stride
    (56, 64, 64, 3, 1),
    (14, 256, 256, 3, 1),
    (7, 512, 512, 3, 1),
    (56, 64, 128, 3, 2),
    (28, 256, 128, 1, 1),
    (28, 64, 96, 5, 1),
    (224, 3, 64, 7, 2),
)
SETS = {
    "suite": SUITE,
    "products": (
        *(f"matmul:m={n},n={n},k={n}" for n in (128, 512, 2048, 4096)),
        "matmul:m=701,n=709,k=691",
        "matmul:m=30000,n=64,k=64",
        "matmul:m=48,n=64,k=50000",
        "matmul:m=600,n=600,k=600,dtype=float64",
    ),
    "convolutions": tuple(
        f"conv2d:n=1,c={c},h={side},w={side},f={f},kernel={k},stride={stride},pad={k // 2}"
        for side, c, f, k, stride in _CONVOLUTIONS
    ),
    "attention": tuple(
        "attention:heads={},seq={},dim={}".format(*shape)
        for shape in ((12, 128, 32), (12, 197, 64), (6, 1500, 64), (2, 4096, 128))
    ),
    "memory": (
        "softmax:rows=1024,cols=4096",
        "layer_norm:rows=512,cols=768",
        "layer_norm:rows=8192,cols=1024",
        "transpose:rows=3008,cols=2000",
        "max_pool2d:n=1,c=64,h=112,w=112,kernel=3,stride=2,pad=1",
        "conv2d:n=1,c=96,h=112,w=112,f=96,kernel=3,stride=2,pad=1,groups=96",
    ),
    "short": (
        *(f"softmax:rows=20000,cols={cols}" for cols in (7, 24)),
        "layer_norm:rows=20000,cols=12",
        *("batch_matmul:b=3000,m={},n={},k={}".format(*shape) for shape in ((2, 3, 8), (4, 4, 4), (7, 9, 11))),
    ),
}
PRIMES = [n for n in range(61, 1100) if all(n % divisor for divisor in range(2, n))]


def random_specs(count, seed):
    """One shape of each awkward kind in turn."""
    generator = random.Random(seed)
    between, pick = generator.randint, generator.choice

    def matmul(m, n, k):
        return f"matmul:m={m},n={n},k={k}"

    def conv2d(side, channels, kernel, stride=1):
        sizes = f"c={32 * between(*channels)},h={side},w={side},f={32 * between(*channels)}"
        return f"conv2d:n=1,{sizes},kernel={kernel},stride={stride},pad={kernel // 2}"

    kinds = [
        lambda: matmul(pick(PRIMES), pick(PRIMES), pick(PRIMES)),
        lambda: matmul(between(1, 6), between(500, 4000), between(500, 2000)),  # a few rows
        lambda: matmul(between(10_000, 50_000), between(8, 64), between(8, 64)),  # tall
        lambda: matmul(between(4, 48), between(4, 48), between(20_000, 100_000)),  # deep
        lambda: f"batch_matmul:b={between(500, 5000)},m={between(2, 16)},n={between(2, 16)},k={between(2, 16)}",
        lambda: f"softmax:rows={between(5000, 50_000)},cols={between(3, 40)}",
        lambda: conv2d(7, (6, 16), 3),
        lambda: conv2d(14, (3, 10), 3),
        lambda: conv2d(pick([14, 28, 56]), (2, 12), 1),
        lambda: conv2d(pick([28, 56]), (1, 5), pick([1, 3]), stride=2),
        lambda: matmul(between(200, 800), between(200, 800), between(200, 800)) + ",dtype=float64",
        lambda: f"dense:m={between(1, 8)},n={between(500, 4000)},k={between(500, 2000)},activation=relu",
        lambda: f"attention:heads={between(2, 12)},seq={between(50, 800)},dim={pick([32, 48, 64, 80, 128])}",
        lambda: f"layer_norm:rows={between(100, 4000)},cols={between(100, 2000)}",
        lambda: conv2d(between(15, 40), (1, 3), pick([5, 7])),
        lambda: f"transpose:rows={between(300, 2500)},cols={between(300, 2500)}",
    ]
    return [kinds[number % len(kinds)]() for number in range(count)]
