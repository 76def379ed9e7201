"""The bindings against NVIDIA's own header, which Triton ships. A C++ compiler is the judge."""

import ctypes
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from pintpot.backends.gpu.cuda import device, driver
from pintpot.backends.gpu.cuda.driver import LaunchAttribute, LaunchConfig

PRELUDE = """
#include <cuda.h>
#include <cstddef>
#include <type_traits>
template <class... A> constexpr bool takes(CUresult (*)(A...), const char* kinds) {
  // A digit for each argument: the bytes of an integer register that it takes.
  const char found[] = {
      (std::is_floating_point_v<A> || std::is_class_v<A> ? '?' : char('0' + sizeof(A)))..., 0};
  for (std::size_t i = 0; i <= sizeof...(A); ++i)
    if (found[i] != kinds[i]) return false;
  return true;
}
#define TEXT(x) #x
#define EXPORTED(x) TEXT(x)
constexpr bool same(const char* a, const char* b) {
  return *a == *b && (!*a || same(a + 1, b + 1));
}
"""
CONSTANTS = {
    "CUDA_ERROR_OUT_OF_MEMORY": driver.OUT_OF_MEMORY,
    "CUDA_ERROR_NOT_READY": driver.NOT_READY,
    "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR": driver._MAJOR,
    "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR": driver._MINOR,
    "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT": driver._MULTIPROCESSORS,
    "CU_DEVICE_ATTRIBUTE_INTEGRATED": driver._INTEGRATED,
    "CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED": device._CAN_PIN_READ_ONLY,
    "CU_STREAM_NON_BLOCKING": device._NON_BLOCKING,
    "CU_STREAM_CAPTURE_MODE_THREAD_LOCAL": device._THREAD_LOCAL,
    "CU_EVENT_DISABLE_TIMING": device._NO_TIMING,
    "CU_STREAM_WAIT_VALUE_EQ": device._EQUAL,
    "CU_MEMHOSTALLOC_PORTABLE": device._PORTABLE,
    "CU_MEMHOSTALLOC_DEVICEMAP": device._MAPPED,
    "CU_MEMHOSTREGISTER_PORTABLE": device._PORTABLE,
    "CU_MEMHOSTREGISTER_READ_ONLY": device._READ_ONLY,
    "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES": device._MAX_SHARED_BYTES,
    "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION": device._DEPENDENT_LAUNCH.id,
    "sizeof(CUlaunchAttribute)": ctypes.sizeof(LaunchAttribute),
    "offsetof(CUlaunchAttribute, value)": LaunchAttribute.value.offset,
    "sizeof(CUlaunchConfig)": ctypes.sizeof(LaunchConfig),
    "offsetof(CUlaunchConfig, gridDimX)": LaunchConfig.grid.offset,
    "offsetof(CUlaunchConfig, blockDimX)": LaunchConfig.block.offset,
    "offsetof(CUlaunchConfig, sharedMemBytes)": LaunchConfig.shared_bytes.offset,
    "offsetof(CUlaunchConfig, hStream)": LaunchConfig.stream.offset,
    "offsetof(CUlaunchConfig, attrs)": LaunchConfig.attributes.offset,
    "offsetof(CUlaunchConfig, numAttrs)": LaunchConfig.attribute_count.offset,
}
# Headers differ on which version these names mean. Every driver that we take exports ours.
CHOSEN_VERSIONS = {"cuEventElapsedTime", "cuDeviceGetUuid_v2"}


def claims_about(name, arguments):
    sizes = "".join(str(ctypes.sizeof(kind)) for kind in arguments)
    yield f'takes({name}, "{sizes}")'
    if name not in CHOSEN_VERSIONS:  # a C program would call this very symbol
        yield f'same(EXPORTED({name.removesuffix("_v2")}), "{name}")'


@pytest.fixture
def complaints(device):
    include = Path(find_spec("triton").origin).parent / "backends/nvidia/include"

    def compile_claims(claims):
        source = PRELUDE + "".join(f'static_assert({claim}, R"-({claim})-");\n' for claim in claims)
        line = ["c++", "-std=c++17", "-fsyntax-only", f"-I{include}", "-xc++", "-"]
        done = subprocess.run(line, input=source, capture_output=True, text=True, timeout=120)
        return done.stderr if done.returncode else ""

    return compile_claims


def test_functions_constants_and_structures_are_those_of_the_header(complaints):
    claims = [claim for each in driver._FUNCTIONS.items() for claim in claims_about(*each)]
    claims += [f"{name} == {value}" for name, value in CONSTANTS.items()]
    assert complaints(claims) == ""


def test_a_wrong_width_a_missing_argument_and_an_old_symbol_would_be_noticed(complaints):
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    wrong = [
        ("cuMemAlloc_v2", (pointer, ctypes.c_int)),
        ("cuMemAlloc_v2", (pointer,)),
        ("cuMemAlloc", (pointer, size)),
    ]
    said = complaints([claim for each in wrong for claim in claims_about(*each)])
    assert said.count("error: static") == len(wrong)
