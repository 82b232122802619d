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
    ]
    return [kinds[number % len(kinds)]() for number in range(count)]
