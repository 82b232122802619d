"""What a target's name means, held against LLVM itself."""

import re
import subprocess
import sys

import llvmlite.binding as llvm
import pytest

import tilewright as tw
from tilewright.kernels.platform.host import LINUX
from tilewright.kernels.platform.processors import PROCESSORS, V4
from tilewright.kernels.target import host_target, resolve_target

LISTING = """
import llvmlite.binding as llvm, sys
llvm.initialize_all_targets()
llvm.Target.from_triple(sys.argv[1]).create_target_machine("help")
"""


@pytest.mark.skipif(llvm.llvm_version_info[0] != 22, reason="the table is that of LLVM 22")
@pytest.mark.parametrize("architecture", LINUX.triples)
def test_every_cpu_that_llvm_knows_is_a_target_of_its_architecture(architecture):
    listing = subprocess.run([sys.executable, "-c", LISTING, LINUX.triples[architecture]], capture_output=True).stderr
    names = set(re.findall(r"^  (\S+) +- Select the", listing.decode(), re.MULTILINE)) - {"generic"}
    taken = set()
    for name in names:
        try:
            taken.add(resolve_target(name).name)
        except tw.InputError as error:
            assert "32-bit" in str(error)
    assert taken == {name for name, processor in PROCESSORS.items() if processor.architecture == architecture}
    assert resolve_target("generic").runs_on(host_target())


def test_no_x86_cpu_is_given_a_feature_that_it_lacks():
    """LLVM inlines a function only into one whose CPU has all its features."""
    llvm.initialize_all_targets()
    cpus = {
        name: resolve_target(name).instructions for name, each in PROCESSORS.items() if each.architecture == "x86_64"
    }
    cpus["goldmont"] = V4  # wrongly, to see that it shows
    lines = []
    for number, (name, features) in enumerate(cpus.items()):
        needs = ",".join(f"+{feature}" for feature in features)
        lines += [
            f'define internal void @needs{number}() "target-cpu"="i386" "target-features"="{needs}" {{',
            'call void asm sideeffect "", ""()\nret void\n}',
            f'define void @"{name}"() "target-cpu"="{name}" {{\ncall void @needs{number}()\nret void\n}}',
        ]
    module, machine = llvm.parse_assembly("\n".join(lines)), llvm.Target.from_triple("i686").create_target_machine()
    module.triple = machine.triple
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1))
    builder.getModulePassManager().run(module, builder)
    assert [name for name in cpus if "@needs" in str(module.get_function(name))] == ["goldmont"]


@pytest.mark.parametrize(
    "key", ["x86-64+7520b5", "ivybridge+757a4f", "znver3+637d67", "sapphirerapids+92c24e", "neoverse-n1+ba84a3"]
)
def test_the_keys_that_stores_hold_stay(key):
    assert resolve_target(key.partition("+")[0]).key == key


@pytest.mark.parametrize(
    ("name", "system", "other"), [("apple-m2", "macos", "apple-m2:linux"), ("znver3", "linux", "znver3:macos")]
)
def test_the_system_is_part_of_the_target(name, system, other):
    usual, unusual = resolve_target(name), resolve_target(other)
    assert usual.system.name == system and usual == resolve_target(f"{name}:{system}")
    assert (str(usual), str(unusual)) == (name, other)
    assert usual.key != unusual.key and not usual.runs_on(unusual) and unusual.for_system_of(usual) == usual


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("graces", r"did you mean grace \(aarch64\)"),
        ("znver", r"did you mean znver\d \(x86_64\)"),
        ("graviton3", "use native"),
        ("grace-hopper", "use native"),
        ("i686", "only 32-bit"),
        ("znver3:windows", "use linux or macos"),
    ],
)
def test_advice_on_an_unknown_name_leads_to_no_unrelated_cpu(name, advice):
    with pytest.raises(tw.InputError, match=advice):
        resolve_target(name)
