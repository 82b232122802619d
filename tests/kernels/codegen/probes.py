"""A few stored workloads and traces, whose machine code stands for that of every kernel.

`python -m tests.kernels.codegen.probes` records their code, and refuses if that has changed under the same version.
"""

import hashlib
import json
import re
from pathlib import Path

import llvmlite.binding as llvm

import tilewright as tw
from tilewright.kernels.backends.compile import compile_schedule
from tilewright.kernels.codegen.compiled import CODEGEN_VERSION
from tilewright.kernels.codegen.llvm import llvm_version
from tilewright.kernels.target import resolve_target

RECORD = Path(__file__).with_name("machine_code.json")
PROBES = [json.loads(line) for line in Path(__file__).with_name("probes.jsonl").read_text().splitlines()]
REMEDY = "raise CODEGEN_VERSION, and run `python -m tests.kernels.codegen.probes`"


def digest(probe, target):
    """Of instructions and constants alone, so that names and comments may change."""
    sch = tw.Schedule(tw.Workload.from_json(json.dumps(probe["workload"])))
    tw.Trace.apply_json_to_schedule(probe["trace"], sch)
    code = compile_schedule(sch, resolve_target(target)).object_code
    if target.startswith("cuda"):
        code = b"".join(re.sub(rb"//.*", b"", code).split())
    else:
        sections = llvm.ObjectFileRef.from_data(code).sections()
        code = b"".join(part.data() for part in sections if (part.name() or b"").startswith((b".text", b".rodata")))
    assert code
    return hashlib.sha256(code).hexdigest()[:12]


def digests():
    return {f"{probe['name']} for {target}": digest(probe, target) for probe in PROBES for target in probe["targets"]}


def recorded():
    """By LLVM version, which stores keep beside ours: another LLVM may change the code without our version moving."""
    record = json.loads(RECORD.read_text())
    return record["code"] if record["codegen_version"] == CODEGEN_VERSION else {}


def changed(before, after):
    return [name for name in before if after.get(name, before[name]) != before[name]]


if __name__ == "__main__":
    code, present = recorded(), digests()
    if moved := changed(code.get(llvm_version(), {}), present):
        raise SystemExit(f"the code of {', '.join(moved)} has changed: {REMEDY}")
    record = {"codegen_version": CODEGEN_VERSION, "code": code | {llvm_version(): present}}
    RECORD.write_text(json.dumps(record, indent=1) + "\n")
