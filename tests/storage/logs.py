"""Small logs in TVM's formats, written from their descriptions."""

import base64
import json


def tensor(*shape, dtype="float32"):
    return ["TENSOR", list(shape), dtype]


CONV = [tensor(1, 8, 14, 14), tensor(16, 8, 3, 3), [2, 2], [1, 1, 1, 1], [1, 1], "NCHW", "NCHW", "float32"]
CONV_SPEC = "conv2d:n=1,c=8,h=14,w=14,f=16,kernel=3,stride=2,pad=1"
KNOBS = [["tile_oc", "sp", [-1, 8]], ["unroll_kw", "ot", True]]


def autotvm(name="conv2d_NCHWc.x86", arguments=CONV, times=(0.001, 0.003), error=0, when=1.6e9):
    config = {"index": 5, "code_hash": None, "entity": KNOBS}
    record = {"input": ["llvm", name, arguments, {}], "config": config, "result": [times, error, 1.5, when]}
    return json.dumps(record | {"version": 0.2, "tvm_version": "0.9.0"})


def old_autotvm():
    shuffled = [*CONV[:2], 8, [3, 3], [1, 1], [2, 2], [1, 1], "NCHW", "float32"]
    described = [
        "conv2d",
        [1, 8, 14, 14, "float32"],
        [16, 8, 3, 3, "float32"],
        [2, 2],
        [1, 1],
        [1, 1],
        "NCHW",
        "float32",
    ]
    config = {"i": 5, "c": None, "e": KNOBS, "t": "direct"}
    return json.dumps(
        {"i": ["llvm", "topi_x86_conv2d", shuffled, {}, described, config], "r": [[0.004], 0, 1, 1.5e9], "v": 0.1}
    )


def ansor(key=("matmul", 16, 32, 24, "float32"), tiled=(16, 24, 32), times=(0.005,), error=0):
    steps = [["SP", 2, 4 * axis, extent, [1, 2, 2], 1] for axis, extent in enumerate(tiled)]
    task = [json.dumps(key), "llvm -keys=cpu ", [4, 64, 64, 0, 0, 0, 0, 0], "", 1, []]
    return json.dumps({"i": [task, [[], steps]], "r": [times, error, 1.0, 1700000000], "v": "v0.6"})


def metaschedule(workload=0, times=(0.006,), block="C"):
    trace = [[["GetBlock", [], [block, "main"], ["b0"]], ["GetLoops", ["b0"], [], ["l1"]]], []]
    return json.dumps([workload, [trace, times, {"kind": "llvm", "keys": ["cpu"], "num-cores": 4, "tag": ""}, None]])


class Module:
    """Builds a line of MetaSchedule's workloads file. Each method returns a node's number."""

    def __init__(self):
        self.nodes = [{"type_key": ""}]
        self.node("tir.Block", writes=self.array(), init=0, body=0)  # the root

    def node(self, kind, **attrs):
        self.nodes.append({"type_key": kind, "attrs": {name: str(value) for name, value in attrs.items()}})
        return len(self.nodes) - 1

    def array(self, *items):
        self.nodes.append({"type_key": "Array", "data": items} if items else {"type_key": "Array"})
        return len(self.nodes) - 1

    def number(self, value):
        return self.node("IntImm", value=value)

    def variables(self, count):
        return [self.node("tir.Var") for _ in range(count)]

    def buffer(self, *shape):
        return self.node("tir.Buffer", shape=self.array(*map(self.number, shape)), dtype="float32")

    def load(self, buffer, *indices):
        return self.node("tir.BufferLoad", buffer=buffer, indices=self.array(*indices))

    def block(self, buffer, indices, value, init=0):
        store = self.node("tir.BufferStore", buffer=buffer, indices=self.array(*indices), value=value)
        self.node("tir.Block", writes=self.array(buffer), init=init, body=store)

    def reduce(self, buffer, indices, *factors, combine="tir.Add"):
        term = self.node("tir.Mul", a=factors[0], b=factors[1]) if len(factors) == 2 else factors[0]
        self.block(buffer, indices, self.node(combine, a=self.load(buffer, *indices), b=term), init=1)

    def line(self):
        graph = json.dumps({"root": 1, "nodes": self.nodes}).encode()
        return json.dumps(["123", base64.b64encode(len(graph).to_bytes(8, "little") + graph).decode()])


def contraction(subscripts, combine="tir.Add", **extents):
    module = Module()
    variable = dict(zip(extents, module.variables(len(extents)), strict=True))
    *inputs, (output, indices) = (
        (module.buffer(*(extents[letter] for letter in letters)), [variable[letter] for letter in letters])
        for letters in subscripts.replace("->", ",").split(",")
    )
    module.reduce(output, indices, *(module.load(buffer, *at) for buffer, at in inputs), combine=combine)
    return module.line()


def padded_convolution():
    m = Module()
    padded = m.buffer(1, 8, 16, 16)
    n, c, y, x = at = m.variables(4)
    inside = m.load(m.buffer(1, 8, 14, 14), n, c, *(m.node("tir.Sub", a=axis, b=m.number(1)) for axis in (y, x)))
    m.block(padded, at, m.node("tir.Call", args=m.array(m.number(1), inside, m.node("FloatImm", value=0))))
    n, f, y, x, c, dy, dx = m.variables(7)
    window = (m.node("tir.Add", a=m.node("tir.Mul", a=a, b=m.number(2)), b=b) for a, b in ((y, dy), (x, dx)))
    weights = m.load(m.buffer(16, 8, 3, 3), f, c, dy, dx)
    m.reduce(m.buffer(1, 16, 7, 7), [n, f, y, x], m.load(padded, n, c, *window), weights)
    return m.line()
