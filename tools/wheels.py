"""Builds wheels for every platform on this one machine, with zig. `make wheels` runs it.

Each needs the headers of its own Python, which micromamba fetches from conda-forge.
"""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PYTHONS = ["3.11", "3.12", "3.13", "3.14"]


class Platform(NamedTuple):
    zig: str
    conda: str
    tag: str
    module: str  # how the compiled module's name ends


PLATFORMS = {
    "linux-x86_64": Platform(
        "x86_64-linux-gnu.2.28",
        "linux-64",
        "manylinux_2_28_x86_64",
        ".cpython-{}-x86_64-linux-gnu.so",
    ),
    "linux-arm64": Platform(
        "aarch64-linux-gnu.2.28",
        "linux-aarch64",
        "manylinux_2_28_aarch64",
        ".cpython-{}-aarch64-linux-gnu.so",
    ),
    "macos-arm64": Platform(
        "aarch64-macos.13.3", "osx-arm64", "macosx_14_0_arm64", ".cpython-{}-darwin.so"
    ),
    "windows-x86_64": Platform("x86_64-windows-gnu", "win-64", "win_amd64", ".cp{}-win_amd64.pyd"),
}


def fetch_python(platform: Platform, version: str) -> Path:
    prefix = ROOT / "build" / "pythons" / f"{platform.conda}-{version}"
    if not any(prefix.glob("include/**/Python.h")):
        if not shutil.which("micromamba"):
            sys.exit("Building wheels needs micromamba, to fetch each platform's Python headers.")
        where = "-p", prefix, "--platform", platform.conda, "-c", "conda-forge"
        subprocess.run(
            ["micromamba", "create", "-qy", "--no-deps", *where, f"python={version}"], check=True
        )
    return prefix


def build(platform: Platform, version: str, folder: Path, moltenvk: Path | None) -> None:
    digits = version.replace(".", "")
    settings = {
        "zig": platform.zig,
        "python": fetch_python(platform, version),
        "wheel.tags": f"cp{digits}-cp{digits}-{platform.tag}",
        "cmake.define.PINTPOT_MODULE_SUFFIX": platform.module.format(digits),
    }
    if "macos" in platform.zig:
        settings["cmake.define.PINTPOT_MOLTENVK"] = moltenvk.resolve() if moltenvk else "OFF"
    # With no isolation, zig stays in one place, and so the kernels compile once for all Pythons.
    pip = sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", folder
    flags = [f"--config-settings={key}={value}" for key, value in settings.items()]
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])  # has cmake
    subprocess.run([*pip, *flags, ROOT], check=True, env=os.environ | {"PATH": path})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--platform", nargs="+", choices=PLATFORMS, default=list(PLATFORMS))
    parser.add_argument("--python", nargs="+", default=PYTHONS, metavar="VERSION")
    parser.add_argument("--out", type=Path, default=ROOT / "dist", metavar="FOLDER")
    parser.add_argument(
        "--moltenvk",
        type=Path,
        metavar="FOLDER",
        help="a folder with libMoltenVK.dylib and its LICENSE, to put in the macOS wheels",
    )
    args = parser.parse_args()
    if not (glslc := shutil.which(os.environ.get("GLSLC") or "glslc")):
        sys.exit("Wheels must have the Vulkan shaders. Install glslc, or name it in GLSLC.")
    os.environ["GLSLC"] = glslc  # once it is named there, a compiler that fails fails the build
    try:
        for name in args.platform:
            for version in args.python:
                build(PLATFORMS[name], version, args.out, args.moltenvk)
    except subprocess.CalledProcessError as error:
        sys.exit(
            f"The wheel for {name} and Python {version} failed, with status {error.returncode}."
        )


if __name__ == "__main__":
    main()
