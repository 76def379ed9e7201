#!/usr/bin/env python3
"""Run Python on this source tree with no network and no virtual environment.

    bare.py WHEELS -m pytest tests/backends/gpu --gpu

Wheels in the folder WHEELS that this Python lacks are unpacked into build/bare/site. The native
module is built with cmake and nanobind, and kept in build/bare/modules under its sources' hash:
bring that folder from a like machine, and nothing is compiled.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from importlib import metadata, util
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MODULE = "_native" + sysconfig.get_config_var("EXT_SUFFIX")


def unpack_missing(wheels: Path, site: Path) -> None:
    for wheel in sorted(wheels.glob("*.whl")):
        try:
            metadata.distribution(wheel.name.split("-")[0])
        except metadata.PackageNotFoundError:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)


def source_hash(native: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(path for path in native.rglob("*") if path.is_file()):
        digest.update(f"{path.relative_to(native)}\0".encode() + path.read_bytes())
    return digest.hexdigest()[:16]


def provide_native(root: Path) -> None:
    """Copying a tree between machines can change its times, so a hash outranks them."""
    native, target = root / "native", root / "src" / "pintpot" / MODULE
    modules = root / "build" / "bare" / "modules"
    kept = modules / f"{source_hash(native)}{MODULE}"
    if not kept.exists():
        earlier = list(modules.glob(f"*{MODULE}"))
        newest = max(path.stat().st_mtime for path in native.rglob("*") if path.is_file())
        if not earlier and target.exists() and target.stat().st_mtime > newest:
            return
        built = compile_native(native, root / "build" / "bare" / "cmake")
        modules.mkdir(parents=True, exist_ok=True)
        shutil.move(built, kept)
        for path in earlier:
            path.unlink()
    if not target.exists() or target.read_bytes() != kept.read_bytes():
        target.unlink(missing_ok=True)  # writing in place would crash a process that has it mapped
        shutil.copy(kept, target)


def compile_native(native: Path, folder: Path) -> Path:
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    cmake, ninja = shutil.which("cmake", path=path), shutil.which("ninja", path=path)
    if not cmake or not util.find_spec("nanobind"):
        sys.exit("Building pintpot's kernels needs cmake and nanobind. Install both with pip.")
    import nanobind

    print("Compiling pintpot's CPU kernels.", file=sys.stderr, flush=True)
    shutil.rmtree(folder, ignore_errors=True)  # its record of what changed goes by times
    configure = [cmake, "-S", str(native), "-B", str(folder), "-DCMAKE_BUILD_TYPE=Release"]
    configure += [f"-DPython_EXECUTABLE={sys.executable}", f"-Dnanobind_DIR={nanobind.cmake_dir()}"]
    configure += ["-G", "Ninja", f"-DCMAKE_MAKE_PROGRAM={ninja}"] if ninja else []
    jobs = str(len(os.sched_getaffinity(0)))
    for command in (configure, [cmake, "--build", str(folder), "--parallel", jobs]):
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            sys.exit(f"{result.stdout}{result.stderr}\npintpot's CPU kernels did not compile.")
    return folder / MODULE


def main(wheels: Path, arguments: list[str]) -> None:
    if not wheels.is_dir():
        sys.exit(f"There is no folder {wheels}. `make gpu-wheels` fills one, given a network.")
    site = ROOT / "build" / "bare" / "site"
    shutil.rmtree(site, ignore_errors=True)
    unpack_missing(wheels, site)
    sys.path.append(str(site))
    if not util.find_spec("gguf"):
        sys.exit(f"{wheels} has no wheel of gguf. `make gpu-wheels` adds it, given a network.")
    provide_native(ROOT)
    paths = [str(ROOT / "src"), str(ROOT), str(site), os.environ.get("PYTHONPATH", "")]
    os.environ |= {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "PYTHONUNBUFFERED": "1"}
    os.execv(sys.executable, [sys.executable, *arguments])


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2:])
