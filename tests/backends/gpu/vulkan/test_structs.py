"""The structures and numbers that are written out by hand, against their definitions."""

import ctypes
import re
import subprocess

from pintpot.backends.gpu.executor import tables
from pintpot.backends.gpu.vulkan import driver, memory, structs, weights
from pintpot.core import kv_codecs, step
from pintpot.formats.quants import QUANT_TYPES
from tests.oracles.required import missing
from tests.support.lavapipe import PREFIX
from tools.building.shaders import SOURCES


def test_structures_and_functions_match_the_headers(tmp_path):
    if not (header := PREFIX / "include/vulkan/vulkan_core.h").exists():
        missing("needs conda-forge's libvulkan-headers")
    registry, lines = (
        (PREFIX / "share/vulkan/registry/vk.xml").read_text(),
        [f'#include "{header}"'],
    )
    for name, kind in structs._TYPES.items():
        if not issubclass(kind, structs.Struct):
            continue
        facts = [f"sizeof(Vk{name}) == {ctypes.sizeof(kind)}"]
        for member in {member for member, _ in kind._fields_} - {"_"}:
            field = getattr(kind, member)
            facts.append(f"offsetof(Vk{name}, {member}) == {field.offset}")
            facts.append(f"sizeof(((Vk{name} *)0)->{member}) == {field.size}")
        if kind.kind is not None:
            own = re.search(rf'category="struct" name="Vk{name}".*?values="(\w+)"', registry, re.S)
            facts.append(f"{own[1]} == {kind.kind}")
        lines += [f'_Static_assert({fact}, "{fact}");' for fact in facts]
    (source := tmp_path / "check.c").write_text("\n".join(lines))
    run = subprocess.run(
        ["gcc", "-fsyntax-only", f"-I{PREFIX}/include", source], capture_output=True, text=True
    )
    assert run.stderr == ""
    for name, described in driver._FUNCTIONS.items():
        pattern = rf"typedef (\w+) \(VKAPI_PTR \*PFN_vk{name}\)\((.*)\)"
        declared = re.search(pattern, header.read_text())
        arguments, colon, _ = described.partition(":")
        assert (len(declared[2].split(",")), declared[1] != "VkResult") == (
            len(arguments),
            bool(colon),
        )


def constants_in(*files):
    text = "".join((SOURCES / name).read_text() for name in files)
    return {name: int(value) for name, value in re.findall(r"\b([A-Z]\w*) = (\d+)[,;]", text)}


def test_the_shaders_constants_are_the_executors():
    found = constants_in("weights.glsl")
    assert [found[name] for name in weights.TYPES] == list(range(len(weights.TYPES)))
    assert set(weights.TYPES) == set(QUANT_TYPES)
    found = constants_in("common.glsl", "selections.glsl")
    shared = {
        name: value
        for name, value in (vars(step) | vars(tables) | vars(memory)).items()
        if name in found
    }
    assert {"RECORD", "SNAPSHOT", "PAGE_TOKENS", "MAX_BLOCKS"} < set(shared)
    assert shared == {name: found[name] for name in shared}
    words = re.findall(
        r"0x(\w{8})u", re.search("SIGNS.8. = .*?;", (SOURCES / "codecs.glsl").read_text(), re.S)[0]
    )
    assert int("".join(reversed(words)), 16) == kv_codecs.SIGNS
