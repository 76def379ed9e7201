"""The build back end: scikit-build-core, with what a machine that has only Python lacks.

scikit-build-core fetches CMake and Ninja where they are missing. This adds a compiler, from PyPI's
`ziglang`, and Python's headers. Its own settings, as in `pip install -C zig=native .`, are:

    zig     use zig even if there is a compiler: `native`, or a target as zig names it
    python  the folder of the Python to build for, if it is not the one that runs
"""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from scikit_build_core import build as scikit
from scikit_build_core.build import build_sdist, get_requires_for_build_sdist  # noqa: F401

Settings = dict[str, str]

ZIG = "ziglang==0.17.*"  # each release of zig changes its flags
SYSTEMS = {"linux": "Linux", "macos": "Darwin", "windows": "Windows"}
PROBE = """
#include <span>
#if defined(__clang__) ? __clang_major__ < 14 : __GNUC__ < 11
#error too old
#endif
static_assert(sizeof(void*) == 8);
std::span<int> numbers;
"""


def succeeds(*command: str, **options) -> bool:
    try:
        return not subprocess.run(command, capture_output=True, text=True, **options).returncode
    except OSError:
        return False


def system_compiler() -> str | None:
    """The one that CXX names, or else the first on PATH that can compile the kernels."""
    if named := os.environ.get("CXX"):
        return named
    if sys.platform == "darwin" and not succeeds("xcode-select", "-p"):
        return None  # /usr/bin/c++ is there, but only opens a dialog
    # On Windows, clang++ usually builds for Microsoft's library, which we do not support.
    names, flags = ["g++", "c++", "clang++"], ["-fsyntax-only"]
    if sys.platform == "win32":  # CMakeLists.txt needs this flag, which came with binutils 2.38
        names, flags = ["g++"], ["-c", "-o", os.devnull, "-Wa,-muse-unaligned-vector-move"]
    for name in names:
        if succeeds(name, "-std=c++20", *flags, "-xc++", "-", input=PROBE):
            return name
    return None


def native_target() -> str:
    cpu = platform.machine().lower().replace("amd64", "x86_64").replace("arm64", "aarch64")
    if sys.platform == "win32":
        return f"{cpu}-windows-gnu"
    if sys.platform == "darwin":
        return f"{cpu}-macos.13.3"
    return f"{cpu}-linux-gnu.2.28" if platform.libc_ver()[0] == "glibc" else f"{cpu}-linux-musl"


def zig_target(settings: Settings) -> str | None:
    target = settings.get("zig") or (None if system_compiler() else "native")
    return native_target() if target == "native" else target


def zig_settings(target: str) -> Settings:
    spec = find_spec("ziglang")
    zig = spec and spec.origin and shutil.which("zig", path=Path(spec.origin).parent)
    if not zig:
        sys.exit(f"pintpot needs a C++ compiler. Install g++, or run: pip install '{ZIG}'")
    cpu, system = target.partition(".")[0].split("-")[:2]
    return {
        "build-dir": f"build/zig/{target}",
        "install.strip": "false",  # zig does it, and the machine may have no strip
        "cmake.define.CMAKE_TOOLCHAIN_FILE": Path("native/zig.cmake").resolve().as_posix(),
        "cmake.define.CMAKE_SYSTEM_NAME": SYSTEMS[system],
        "cmake.define.CMAKE_SYSTEM_PROCESSOR": cpu,
        "cmake.define.ZIG": Path(zig).as_posix(),
        "cmake.define.ZIG_TARGET": target,
    }


def download_headers() -> Path:
    """Debian and Ubuntu keep them in a package of their own. Unpacking it needs no root."""
    version, folder = sysconfig.get_python_version(), Path("build/python-headers").resolve()
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    print(f"Python's C headers are missing. Downloading libpython{version}-dev with apt-get.")
    if not (
        succeeds("apt-get", "download", f"libpython{version}-dev", cwd=folder)
        and succeeds("dpkg-deb", "--extract", str(next(folder.glob("*.deb"))), str(folder))
    ):
        sys.exit(
            "pintpot needs Python's C headers. Install python3-dev (Debian, Ubuntu) or "
            "python3-devel (Fedora), or let uv supply a Python: uv tool install --managed-python"
        )
    return folder / f"usr/include/python{version}"


def python_settings(prefix: str | None) -> Settings:
    if prefix:
        include = next(Path(prefix, "include").rglob("Python.h")).parent
    elif not ((include := Path(sysconfig.get_path("include"))) / "Python.h").exists():
        include = download_headers()
    libraries = Path(prefix or sys.base_prefix).glob("libs/python3?*.lib")  # only on Windows
    return {
        "cmake.define.PINTPOT_PYTHON_INCLUDE": include.as_posix(),
        "cmake.define.PINTPOT_PYTHON_LIBRARY": min(map(Path.as_posix, libraries), default=""),
    }


def for_scikit(settings: Settings | None) -> Settings:
    theirs = {key: value for key, value in (settings or {}).items() if key not in ("zig", "python")}
    if sys.platform == "win32":  # where the default is Visual Studio
        os.environ.setdefault("CMAKE_GENERATOR", "Ninja")
    return theirs


def with_tools(settings: Settings | None) -> Settings:
    settings = settings or {}
    tools = python_settings(settings.get("python"))
    if target := zig_target(settings):
        print(f"Compiling with zig, for {target}. This takes a few minutes.")
        tools |= zig_settings(target)
    elif compiler := system_compiler():
        os.environ["CXX"] = compiler
    return tools | for_scikit(settings)


def get_requires_for_build_wheel(config_settings: Settings | None = None) -> list[str]:
    requires = scikit.get_requires_for_build_wheel(for_scikit(config_settings))
    return [*requires, ZIG] if zig_target(config_settings or {}) else requires


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: Settings | None = None
) -> str:
    return scikit.prepare_metadata_for_build_wheel(metadata_directory, for_scikit(config_settings))


def build_wheel(
    wheel_directory: str,
    config_settings: Settings | None = None,
    metadata_directory: str | None = None,
) -> str:
    return scikit.build_wheel(wheel_directory, with_tools(config_settings), metadata_directory)


def build_editable(
    wheel_directory: str,
    config_settings: Settings | None = None,
    metadata_directory: str | None = None,
) -> str:
    return scikit.build_editable(wheel_directory, with_tools(config_settings), metadata_directory)


get_requires_for_build_editable = get_requires_for_build_wheel
prepare_metadata_for_build_editable = prepare_metadata_for_build_wheel
