import pytest

from tests.kernels.codegen.probes import PROBES, REMEDY, changed, digest, digests, recorded
from tilewright.kernels.codegen.builder import Builder, Value
from tilewright.kernels.codegen.llvm import llvm_version


def test_the_version_moves_with_the_machine_code():
    code = recorded()
    assert code, "CODEGEN_VERSION has moved: run `python -m tests.kernels.codegen.probes`"
    if llvm_version() not in code:
        pytest.skip(f"no code is recorded for LLVM {llvm_version()}: run `python -m tests.kernels.codegen.probes`")
    present = digests()

    assert present.keys() == code[llvm_version()].keys()
    assert not changed(code[llvm_version()], present), REMEDY


def test_other_instructions_change_a_digest_and_other_names_do_not(monkeypatch):
    before, fresh = digest(PROBES[0], "x86-64-v3"), Builder.fresh
    monkeypatch.setattr(Builder, "fresh", lambda self, prefix="v": fresh(self, f"tidied.{prefix}"))
    assert digest(PROBES[0], "x86-64-v3") == before

    monkeypatch.setattr(Value, "fma", lambda self, factor, addend: self * factor + addend)
    assert digest(PROBES[0], "x86-64-v3") != before
