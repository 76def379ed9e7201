cmake_minimum_required(VERSION 3.20)
project(pintpot LANGUAGES CXX)

option(PINTPOT_SELF_TEST "Build the self-test in place of the Python module" OFF)
option(PINTPOT_EMULATE_AVX512 "Run the AVX-512 kernels on AVX2, through SIMDe" OFF)

if(MSVC)
  message(FATAL_ERROR "pintpot's kernels need GCC or Clang. On Windows, use WSL2 or MinGW-w64.")
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
include_directories(.)
# No contraction: a token's bits must not depend on which tile size the compiler fused.
add_compile_options(-Wall -Wno-psabi -ffp-contract=off -fno-math-errno)
if(MINGW)
  add_link_options(-static)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # GCC aligns Windows' stack to only 16 bytes, yet spills wide vectors as if it were more.
    add_compile_options(-Wa,-muse-unaligned-vector-move)
  endif()
endif()
if(PINTPOT_EMULATE_AVX512)
  add_compile_definitions(PINTPOT_EMULATE_AVX512)
endif()

find_package(Threads REQUIRED)
file(GLOB core_sources CONFIGURE_DEPENDS encoders/*.cpp ops/*.cpp runtime/*.cpp)
file(GLOB kernel_sources CONFIGURE_DEPENDS kernels/*.cpp)
file(GLOB binding_sources CONFIGURE_DEPENDS python/*.cpp)
add_library(core STATIC ${core_sources})
target_link_libraries(core PUBLIC Threads::Threads)

# Only these objects get an instruction set's flags, so one build runs on every CPU of its family.
function(add_kernels name)
  add_library(kernels_${name} OBJECT ${kernel_sources})
  target_compile_definitions(kernels_${name} PRIVATE PINTPOT_SIMD_HEADER="simd/${name}.h")
  target_compile_options(kernels_${name} PRIVATE ${ARGN})
  target_sources(core PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

# Ordering instructions before registers are chosen makes the K types' matvecs 5% faster.
set_source_files_properties(kernels/kernels.cpp PROPERTIES COMPILE_OPTIONS
  "$<$<CXX_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure>")

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx2 ${avx2})
  if(PINTPOT_EMULATE_AVX512)
    add_kernels(avx512 ${avx2})
  else()
    # GCC 12 warns about its own AVX-512 headers.
    add_kernels(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni
      -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon -march=armv8.2-a+dotprod)
endif()

if(PINTPOT_SELF_TEST)
  add_executable(self_test tests/self_test.cpp)
  target_link_libraries(self_test PRIVATE core)
else()
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native ${binding_sources})
  target_link_libraries(_native PRIVATE core)
  install(TARGETS _native LIBRARY DESTINATION pintpot)
endif()
