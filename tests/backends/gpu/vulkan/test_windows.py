"""The Windows wheel in dist/ serves under Wine, whose Vulkan leads to lavapipe."""

import os
import shutil
import subprocess
import sys

import httpx
import pytest

from tests.oracles.required import missing
from tests.support import lavapipe
from tests.support.command import served
from tests.support.paths import ROOT

WINE = "/usr/lib/wine/wine64"
# Wheels that are written in Rust import this from a library that Wine 8 lacks.
RANDOM = """
char SystemFunction036(void*, unsigned long);
__declspec(dllexport) int ProcessPrng(void* to, size_t size) { return SystemFunction036(to, size); }
"""
pytestmark = pytest.mark.full


@pytest.fixture
def windows(tmp_path):
    """A script that runs Windows' Python, with the wheel installed, and its environment."""
    if not (wheel := next(ROOT.glob("dist/*-cp311-win_amd64.whl"), None)):
        pytest.skip('needs make wheels ARGS="--platform windows-x86_64 --python 3.11"')
    if not all(map(shutil.which, (WINE, "Xvfb", "micromamba"))):
        missing("needs micromamba, and Debian's wine64 and xvfb")
    prefix = tmp_path / "python"
    conda = "micromamba", "create", "-qy", "--platform", "win-64", "-c", "conda-forge", "-p", prefix
    subprocess.run([*conda, "python=3.11"], check=True)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--only-binary=:all:"]
    pip += [
        "--platform=win_amd64",
        "--python-version=3.11",
        "--target",
        prefix / "Lib/site-packages",
    ]
    # pip picks dependencies for this system, so it would leave out colorama.
    subprocess.run([*pip, wheel, "colorama"], check=True, capture_output=True)
    (source := tmp_path / "random.c").write_text(f"#include <stddef.h>{RANDOM}")
    zig = sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-windows-gnu", "-shared"
    subprocess.run([*zig, source, "-ladvapi32", "-o", prefix / "bcryptprimitives.dll"], check=True)
    (script := tmp_path / "python.sh").write_text(
        f'#!/bin/sh\nexec {WINE} {prefix}/python.exe "$@"'
    )
    script.chmod(0o755)
    # Wine's Vulkan comes with its X11 driver.
    with subprocess.Popen(["Xvfb", "-displayfd", "1"], stdout=subprocess.PIPE, text=True) as screen:
        env = os.environ | {
            "DISPLAY": f":{screen.stdout.readline().strip()}",
            "WINEPREFIX": str(tmp_path / "wine"),
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree=;mshtml=",
            "WINEPATH": f"Z:{prefix}/Library/bin",
            "VK_DRIVER_FILES": str(lavapipe.manifest()),
            "PINTPOT_CACHE": f"Z:{tmp_path}/cache",
        }
        yield script, env
        subprocess.run(["/usr/lib/wine/wineserver", "-k"], env=env)
        screen.terminate()


def test_the_demo_answers_as_on_the_cpu(windows, demo_model):
    script, env = windows
    asked = {"prompt": "The capital of France is", "n_predict": 4, "temperature": 0}
    flags, answers = ("-m", f"Z:{demo_model}", "-c", 256, "-ub", 32, "-np", 1), {}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}  # Wine takes no other kind
    for name in ("cpu", "vulkan"):
        with served(*flags, "--device", name, python=script, env=env, **pipes) as (url, _):
            reply = httpx.post(f"{url}/completion", json=asked, timeout=600)
            answers[name] = reply.json()["content"]
            assert httpx.get(f"{url}/props").json()["device"] == name
    assert answers["vulkan"] == answers["cpu"] and "Paris" in answers["vulkan"]
