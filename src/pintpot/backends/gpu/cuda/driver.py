"""The CUDA driver's C interface, which every machine with an NVIDIA driver has."""

import ctypes
import sys
import uuid
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from typing import Any

from pintpot.backends.gpu.waiting import watchdog
from pintpot.core.placement import Gpu
from pintpot.errors import DeviceError, SettingsError

OUT_OF_MEMORY, NOT_READY = 2, 600
OLDEST_VERSION = 12000
_MAJOR, _MINOR, _MULTIPROCESSORS, _INTEGRATED = 75, 76, 16, 18

_P, _U, _I, _S = c_void_p, c_uint, c_int, c_size_t
# Handles, addresses and results' places are all pointer-sized.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "cuInit": (_U,),
    "cuDriverGetVersion": (_P,),
    "cuGetErrorString": (_I, _P),
    "cuDeviceGetCount": (_P,),
    "cuDeviceGet": (_P, _I),
    "cuDeviceGetName": (_P, _I, _I),
    "cuDeviceGetUuid_v2": (_P, _I),
    "cuDeviceGetAttribute": (_P, _I, _I),
    "cuDeviceTotalMem_v2": (_P, _I),
    "cuDevicePrimaryCtxRetain": (_P, _I),
    "cuDevicePrimaryCtxRelease_v2": (_I,),
    "cuCtxSetCurrent": (_P,),
    "cuCtxPushCurrent_v2": (_P,),
    "cuCtxPopCurrent_v2": (_P,),
    "cuMemGetInfo_v2": (_P, _P),
    "cuMemAlloc_v2": (_P, _S),
    "cuMemFree_v2": (_P,),
    "cuMemsetD8Async": (_P, ctypes.c_ubyte, _S, _P),
    "cuMemHostAlloc": (_P, _S, _U),
    "cuMemFreeHost": (_P,),
    "cuMemHostRegister_v2": (_P, _S, _U),
    "cuMemHostUnregister": (_P,),
    "cuMemcpyAsync": (_P, _P, _S, _P),
    "cuModuleLoadData": (_P, c_char_p),
    "cuModuleUnload": (_P,),
    "cuModuleGetFunction": (_P, _P, c_char_p),
    "cuFuncSetAttribute": (_P, _I, _I),
    "cuLaunchKernelEx": (_P, _P, _P, _P),
    "cuStreamCreate": (_P, _U),
    "cuStreamDestroy_v2": (_P,),
    "cuStreamQuery": (_P,),
    "cuStreamWaitEvent": (_P, _P, _U),
    "cuStreamWaitValue32_v2": (_P, _P, _U, _U),
    "cuStreamWriteValue32_v2": (_P, _P, _U, _U),
    "cuStreamBeginCapture_v2": (_P, _I),
    "cuStreamEndCapture": (_P, _P),
    "cuGraphInstantiateWithFlags": (_P, _P, ctypes.c_ulonglong),
    "cuGraphLaunch": (_P, _P),
    "cuGraphDestroy": (_P,),
    "cuGraphExecDestroy": (_P,),
    "cuEventCreate": (_P, _U),
    "cuEventDestroy_v2": (_P,),
    "cuEventRecord": (_P, _P),
    "cuEventQuery": (_P,),
    "cuEventElapsedTime": (_P, _P, _P),
}


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(LaunchAttribute)),
        ("attribute_count", c_uint),
    )


class CudaError(DeviceError):
    def __init__(self, function: str, code: int, meaning: str) -> None:
        super().__init__(f"{function}: {meaning} (CUDA error {code})")
        self.code = code


class Driver:
    """Its attributes are the driver's functions, which raise CudaError."""

    def __init__(self, library: ctypes.CDLL) -> None:
        for name, arguments in _FUNCTIONS.items():
            function = getattr(library, name)
            function.argtypes = arguments
            if name != "cuGetErrorString":
                function.errcheck = self._check
            # Pinning reads the weights from the disk, which may take any time.
            if name != "cuMemHostRegister_v2":
                function = watchdog().watched(f"The NVIDIA driver's {name}", function)
            setattr(self, name, function)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        raise AttributeError(name)

    def _check(self, code: int, function: Any, arguments: object) -> int:
        # Under WSL2 other calls too say "not ready", when the GPU's memory has run out.
        if code and not (code == NOT_READY and function.__name__.endswith("Query")):
            text = c_char_p()
            self.cuGetErrorString(code, byref(text))
            raise CudaError(function.__name__, code, (text.value or b"unknown").decode())
        return code

    def get(self, name: str, *arguments: object, kind: Any = c_void_p) -> Any:
        """Call a function whose first argument receives its result."""
        result = kind()
        getattr(self, name)(byref(result), *arguments)
        return result.value


@cache
def load() -> Driver:
    if sys.platform != "linux":
        hint = " On Windows, run pintpot inside WSL2." if sys.platform == "win32" else ""
        raise SettingsError(f"pintpot drives NVIDIA GPUs only on Linux.{hint}")
    too_old = "The NVIDIA driver is too old: pintpot needs version 525 or newer. Update it."
    try:
        driver = Driver(ctypes.CDLL("libcuda.so.1"))
        driver.cuInit(0)
    except OSError:
        raise SettingsError(
            "No NVIDIA driver was found. If this machine has an NVIDIA GPU, install one (in "
            "Docker, add --gpus all; in WSL2, it comes from Windows)."
        ) from None
    except AttributeError:
        raise SettingsError(too_old) from None
    except CudaError as error:
        raise SettingsError(
            f"The NVIDIA driver cannot start ({error.cause}). Check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES."
        ) from None
    if version(driver) < OLDEST_VERSION:
        raise SettingsError(too_old)
    return driver


def version(driver: Driver) -> int:
    return int(driver.get("cuDriverGetVersion", kind=c_int))


def find_gpus() -> list[Gpu]:
    """Opens none of them, and so takes all of their memory to be free."""
    driver, gpus = load(), []
    for index in range(driver.get("cuDeviceGetCount", kind=c_int)):
        handle = driver.get("cuDeviceGet", index, kind=c_int)
        name = ctypes.create_string_buffer(256)
        driver.cuDeviceGetName(name, len(name), handle)
        major, minor, multiprocessors, integrated = (
            driver.get("cuDeviceGetAttribute", attribute, handle, kind=c_int)
            for attribute in (_MAJOR, _MINOR, _MULTIPROCESSORS, _INTEGRATED)
        )
        total = driver.get("cuDeviceTotalMem_v2", handle, kind=c_size_t)
        capability, text = 10 * major + minor, name.value.decode(errors="replace")
        gpus.append(Gpu(index, text, total, total, capability, multiprocessors, bool(integrated)))
    return gpus


def gpu_uuid(index: int) -> str:
    """As NVML and nvidia-smi write it."""
    driver, raw = load(), ctypes.create_string_buffer(16)
    driver.cuDeviceGetUuid_v2(raw, driver.get("cuDeviceGet", index, kind=c_int))
    return f"GPU-{uuid.UUID(bytes=raw.raw)}"
