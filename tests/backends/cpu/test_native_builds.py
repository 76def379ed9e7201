"""native/tests/self_test.cpp, for the instruction sets that this CPU lacks and under sanitizers."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from pintpot.backends.cpu import instruction_sets
from tests.oracles.required import missing
from tests.support.paths import ROOT

NATIVE = ROOT / "native"
on_x86 = pytest.mark.skipif(
    platform.machine() != "x86_64" or "avx2" not in instruction_sets(), reason="needs x86 with AVX2"
)
FEW_TYPES = "-DPINTPOT_FEW_TYPES=ON"
some_or_all_types = pytest.mark.parametrize(
    "types",
    [pytest.param([FEW_TYPES], id="sample"), pytest.param([], id="all", marks=pytest.mark.full)],
)


def need(*programs_or_files):
    for name in programs_or_files:
        if not (shutil.which(name) or (Path(name).is_absolute() and Path(name).exists())):
            missing(f"needs {name}")


def self_test(folder, *options, emulator=(), arguments=()):
    need("cmake")
    configure = ["cmake", "-S", NATIVE, "-B", folder, "-DPINTPOT_SELF_TEST=ON", *options]
    configure += ["-DCMAKE_UNITY_BUILD=ON", "-DCMAKE_UNITY_BUILD_BATCH_SIZE=0"]  # half the time
    build = ["cmake", "--build", folder, "--parallel", str(min(8, os.cpu_count()))]
    program = "self_test.exe" if "-DCMAKE_SYSTEM_NAME=Windows" in options else "self_test"
    for command in (configure, build, [*emulator, folder / program, *arguments]):
        done = subprocess.run(command, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@on_x86
@some_or_all_types
def test_neon_under_qemu(tmp_path, types):
    need("aarch64-linux-gnu-g++", "qemu-aarch64")
    report = self_test(
        tmp_path,
        *types,
        "-DCMAKE_CXX_FLAGS=-O1" if types else "-DCMAKE_BUILD_TYPE=Release",
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
        "-DCMAKE_EXE_LINKER_FLAGS=-static",
        emulator=["qemu-aarch64", "-cpu", "max"],
    )
    assert "neon delta_net" in report
    assert "neon_i8mm delta_net" in report


@on_x86
@pytest.mark.skipif("avx512" in instruction_sets(), reason="this CPU runs those kernels itself")
@some_or_all_types
def test_avx512_under_simde(tmp_path, types):
    need("/usr/include/simde/x86/avx512.h")
    options = "-DCMAKE_CXX_FLAGS=-O1", "-DPINTPOT_EMULATE_AVX512=ON", "-DPINTPOT_WITHOUT=avx2"
    report = self_test(tmp_path, *options, *types)
    assert "avx512 delta_net" in report


@pytest.mark.full
@pytest.mark.skipif("avx512" not in instruction_sets(), reason="needs AVX-512 with VNNI")
def test_avx_vnni_in_avx512s_encoding(tmp_path):
    options = "-DPINTPOT_EMULATE_AVX_VNNI=ON", "-DPINTPOT_WITHOUT=avx512"
    assert "avx_vnni delta_net" in self_test(tmp_path, "-DCMAKE_BUILD_TYPE=Release", *options)


@pytest.mark.full
@on_x86
def test_windows_under_wine(tmp_path, monkeypatch):
    need("x86_64-w64-mingw32-g++-posix", "/usr/lib/wine/wine64")
    monkeypatch.setenv("WINEPREFIX", str(tmp_path / "wine"))
    report = self_test(
        tmp_path,
        "-DCMAKE_BUILD_TYPE=Release",
        "-DCMAKE_SYSTEM_NAME=Windows",
        "-DCMAKE_SYSTEM_PROCESSOR=AMD64",
        "-DCMAKE_CXX_COMPILER=x86_64-w64-mingw32-g++-posix",
        emulator=["/usr/lib/wine/wine64"],
    )
    assert "avx2 delta_net" in report


def sanitized(folder, sanitizer, *options, **run):
    flags = f"-DCMAKE_CXX_FLAGS=-O1 -fsanitize={sanitizer} -fno-sanitize-recover=all"
    # The sanitizers of older compilers need a fixed address space.
    fixed = ["setarch", "-R"] if shutil.which("setarch") else []
    return self_test(folder, flags, *options, emulator=fixed, **run)


every_sanitizer = pytest.mark.parametrize(
    "sanitizer", ["address,undefined", pytest.param("thread", marks=pytest.mark.full)]
)


@pytest.mark.full
@every_sanitizer
def test_the_portable_kernels_under_a_sanitizer(tmp_path, sanitizer):
    report = sanitized(tmp_path, sanitizer, FEW_TYPES, "-DPINTPOT_WITHOUT=avx2;avx512")
    assert "portable delta_net" in report


@pytest.mark.full
@every_sanitizer
def test_this_cpus_kernels_under_a_sanitizer(tmp_path, sanitizer):
    lacking = ";".join({"avx512", "avx_vnni"} - set(instruction_sets()))
    report = sanitized(tmp_path, sanitizer, f"-DPINTPOT_WITHOUT={lacking}", arguments=["deep"])
    assert f"{instruction_sets()[0]} depth" in report
