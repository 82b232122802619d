"""Target descriptions: what the rules and the code generator may assume about a CPU or a GPU."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from difflib import get_close_matches
from functools import cache

from tilewright.kernels.errors import InputError
from tilewright.kernels.expr.dtypes import DTYPES, INDEX
from tilewright.kernels.platform.cuda import NoGpuError, describe_gpu
from tilewright.kernels.platform.machine import MachineClass, machine_class

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
NVPTX = "nvptx64-nvidia-cuda"
KIB, MIB = 1 << 10, 1 << 20
CACHE_LINE = 64  # bytes
SHORT_STRIDE = 4  # elements, up to which whole loads and shuffles beat a gather

# Code uses these features and no others, so a target runs wherever they are present, whatever the CPU's name.
_V2 = ("popcnt", "sse3", "sse4.1", "sse4.2", "ssse3")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "fma", "lzcnt")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")
_NEON = ("neon",)

# LLVM's CPU names, by their features and the caches of one core (L1 data, L2) and of all (L3).
_FAMILIES = (
    ("x86-64", (), 32 * KIB, 256 * KIB, 8 * MIB),
    ("x86-64-v2 nehalem westmere goldmont tremont", _V2, 32 * KIB, 256 * KIB, 8 * MIB),
    ("sandybridge ivybridge", (*_V2, "avx"), 32 * KIB, 256 * KIB, 8 * MIB),
    ("x86-64-v3 core-avx2 haswell broadwell skylake", _V3, 32 * KIB, 256 * KIB, 8 * MIB),
    ("znver1 znver2 znver3", _V3, 32 * KIB, 512 * KIB, 16 * MIB),
    ("alderlake raptorlake meteorlake arrowlake lunarlake pantherlake", _V3, 48 * KIB, 1280 * KIB, 18 * MIB),
    ("gracemont sierraforest", _V3, 32 * KIB, MIB, 16 * MIB),
    ("x86-64-v4 skylake-avx512 cascadelake cooperlake", _V4, 32 * KIB, MIB, 24 * MIB),
    ("icelake-client rocketlake", _V4, 48 * KIB, 512 * KIB, 8 * MIB),
    ("icelake-server tigerlake", _V4, 48 * KIB, 1280 * KIB, 24 * MIB),
    ("sapphirerapids emeraldrapids graniterapids", _V4, 48 * KIB, 2 * MIB, 48 * MIB),
    ("znver4 znver5", _V4, 32 * KIB, MIB, 32 * MIB),
    ("cortex-a53 cortex-a55 cortex-a57 cortex-a72", _NEON, 32 * KIB, 256 * KIB, MIB),
    ("cortex-a76 cortex-a78 cortex-x1 cortex-x2 cortex-x3 cortex-x4", _NEON, 64 * KIB, 512 * KIB, 4 * MIB),
    ("neoverse-n1 neoverse-n2 neoverse-n3 neoverse-v1 neoverse-v2 neoverse-v3", _NEON, 64 * KIB, MIB, 32 * MIB),
    ("ampere1 ampere1a", _NEON, 64 * KIB, 2 * MIB, 32 * MIB),
    ("apple-m1 apple-m2 apple-m3 apple-m4", _NEON, 128 * KIB, 3 * MIB, 12 * MIB),
)

# A GPU's compute capability: the oldest PTX version that knows it, so that the oldest driver will do.
PTX_VERSIONS = {75: 70, 80: 70, 86: 71, 87: 74, 89: 78, 90: 78, 100: 86, 120: 87}


@dataclass(frozen=True, slots=True)
class Target:
    """`name` is an LLVM CPU name, which steers instruction scheduling; `features` are the instructions in use."""

    name: str
    triple: str
    features: tuple[str, ...]
    vector_bytes: int
    registers: int
    l1: int
    l2: int
    l3: int

    @property
    def architecture(self) -> str:
        return self.triple.split("-")[0].replace("arm64", "aarch64")

    @property
    def subtarget(self) -> tuple[str, str]:
        """LLVM's CPU and features. A CPU is the baseline, so that no instruction can slip in through its name."""
        if self.triple == NVPTX:
            capability = int(self.name.rpartition("_")[2])
            return f"sm_{capability}", f"+ptx{PTX_VERSIONS[capability]}"
        baseline = "x86-64" if self.architecture == "x86_64" else "generic"
        return baseline, ",".join(f"+{feature}" for feature in self.features)

    @property
    def key(self) -> str:
        """What records are stored under: the name, and a hash of the architecture and the features."""
        described = ",".join([self.architecture, *sorted(self.features)])
        return f"{self.name}+{hashlib.sha256(described.encode()).hexdigest()[:6]}"

    def lanes(self, dtype: str, read: Iterable[str] = ()) -> int:
        """As many as fit for the widest data. An int64 that is `read` is taken for an index, often one for all."""
        return self.vector_bytes // max(DTYPES[each].bytes for each in {dtype, *(set(read) - {INDEX})})

    def runs_on(self, host: Target) -> bool:
        return self.architecture == host.architecture and set(self.features) <= set(host.features)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_json(text: str) -> Target:
        fields = json.loads(text)
        return Target(**fields | {"features": tuple(fields["features"])})

    def __str__(self) -> str:
        return self.name


def resolve_target(target: str | Target | None = "native") -> Target:
    """The description of `native`, of an LLVM CPU name, or of `cuda` or `cuda:sm_NN`."""
    if isinstance(target, Target):
        return target
    name = str(target or "native").strip().lower()
    if name in ("native", "llvm"):
        return host_target()
    if name.startswith("cuda"):
        return _resolve_gpu(name)
    for names, features, l1, l2, l3 in _FAMILIES:
        if name in names.split():
            return _describe(name, ARM if features == _NEON else X86, features, (l1, l2, l3))
    if name == host_target().name:
        return host_target()
    known = ["native", "cuda", *(known for family in _FAMILIES for known in family[0].split())]
    close = get_close_matches(name, known, n=1)
    remedy = f"did you mean {close[0]}?" if close else "use native, or a CPU name such as x86-64-v3 or neoverse-n1"
    raise InputError(f"unknown target {target!r}: {remedy}")


@cache
def host_target() -> Target:
    import llvmlite.binding as llvm

    triple, name = llvm.get_process_triple(), llvm.get_host_cpu_name()
    if triple.startswith("x86_64"):
        present = llvm.get_host_cpu_features()
        features = tuple(feature for feature in _V4 if present.get(feature))
        if not set(_V4) <= set(features):
            features = tuple(feature for feature in features if not feature.startswith("avx512"))
    elif triple.startswith(("aarch64", "arm64")):
        features = _NEON
    else:
        raise InputError(f"Tilewright generates code for x86-64 and aarch64, and this machine is {triple}")
    usual = next((family[2:] for family in _FAMILIES if name in family[0].split()), _FAMILIES[0][2:])
    machine = machine_class()
    return _describe(name, triple, features, (machine.l1 or usual[0], machine.l2 or usual[1], machine.l3 or usual[2]))


def _describe(name: str, triple: str, features: tuple[str, ...], caches: tuple[int, ...]) -> Target:
    vector_bytes = 64 if "avx512f" in features else 32 if "avx" in features else 16
    registers = 32 if "avx512f" in features or "neon" in features else 16
    return Target(name, triple, tuple(sorted(features)), vector_bytes, registers, *caches)


def gpu_target(capability: int) -> Target:
    """For the newest known architecture that is no newer. The driver compiles PTX for any later one."""
    features = tuple(f"sm_{known}" for known in PTX_VERSIONS if known <= capability)
    if not features:
        raise NoGpuError(f"sm_{capability} is too old: Tilewright needs a GPU of sm_{min(PTX_VERSIONS)} or later")
    return Target(f"cuda:{features[-1]}", NVPTX, features, 16, 255, 48 * KIB, 4 * MIB, 0)


def host_gpu() -> tuple[Target, MachineClass]:
    capability, machine = describe_gpu()
    return gpu_target(capability), machine


def _resolve_gpu(name: str) -> Target:
    """Plain `cuda` is this machine's GPU or, if it has none, the oldest architecture, whose code runs on all."""
    if name == "cuda":
        with suppress(NoGpuError):
            return host_gpu()[0]
        return gpu_target(min(PTX_VERSIONS))
    known = {f"cuda:sm_{capability}": capability for capability in PTX_VERSIONS}
    if name not in known:
        raise InputError(f"unknown target {name!r}: use cuda, or one of {', '.join(known)}")
    return gpu_target(known[name])
