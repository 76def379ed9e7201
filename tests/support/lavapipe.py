"""Mesa's Vulkan driver for the CPU, with the validation layers, as `.ci/run` installs them."""

import ctypes
import os
from contextlib import contextmanager
from pathlib import Path

from tests.oracles.required import missing

PREFIX = Path(os.environ.get("LAVAPIPE_PREFIX") or Path(__file__).parents[2] / ".oracle/vulkan")
PACKAGES = "mesa-lavapipe libvulkan-loader libvulkan-headers vulkan-validation-layers shaderc"


# The layers need a newer C++ library than Debian's, and whichever loads first stays.
if (PREFIX / "lib/libstdc++.so.6").exists():
    ctypes.CDLL(PREFIX / "lib/libstdc++.so.6")


def build_shaders():
    from filelock import FileLock

    from pintpot.backends.gpu.vulkan import spirv
    from tools.building import shaders

    if not (compiler := PREFIX / "bin/glslc").exists():
        missing(f"needs lavapipe: micromamba create -p {PREFIX} -c conda-forge {PACKAGES}")
    with FileLock(spirv.folder() / ".lock"):
        shaders.build(compiler, spirv.folder())


def manifest():
    """Past 8 lanes, Mesa 26.2 overruns its stack. Debian's 22.3 runs 16, even if it claims 32."""
    if os.environ.get("LP_NATIVE_VECTOR_WIDTH") != "512":
        return next(PREFIX.glob("share/vulkan/icd.d/lvp_icd*.json"))
    if not (path := Path("/usr/share/vulkan/icd.d/lvp_icd.x86_64.json")).exists():
        missing("needs Debian's mesa-vulkan-drivers")
    return path


def environment(log):
    return {
        "PINTPOT_VULKAN_LIBRARY": PREFIX / "lib/libvulkan.so.1",
        "VK_DRIVER_FILES": manifest(),
        "VK_LAYER_PATH": PREFIX / "share/vulkan/explicit_layer.d",
        "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
        "VK_LAYER_VALIDATE_SYNC": 1,
        "VK_LAYER_REPORT_FLAGS": "error,warn",
        "VK_LAYER_ENABLE_MESSAGE_LIMIT": 0,
        "VK_LAYER_LOG_FILENAME": log,
        "LD_PRELOAD": PREFIX / "lib/libstdc++.so.6",  # for subprocesses
    }


@contextmanager
def validated(monkeypatch, folder):
    """A process has one log, since it keeps its instance. Its subprocesses share another."""
    from pintpot.backends.gpu.vulkan import driver

    build_shaders()
    own, others = folder / "validation.log", folder / "subprocess-validation.log"
    for name, value in environment(own).items():
        monkeypatch.setenv(name, str(value))
    driver.load()
    monkeypatch.setenv("VK_LAYER_LOG_FILENAME", str(others))
    others.write_text("")
    with own.open() as log:  # the layer makes it, so it is there only if the layer is
        log.read()
        yield log
        assert log.read() + others.read_text() == ""
