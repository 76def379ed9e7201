#include "runtime/dispatch.h"

#include <stdexcept>
#include <string>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__x86_64__)
#include <cpuid.h>
#endif

namespace pintpot {

#define DECLARE_TABLE(isa)     \
  namespace isa {              \
  extern const Kernels kTable; \
  }
DECLARE_TABLE(portable)
DECLARE_TABLE(avx2)
DECLARE_TABLE(avx512)
DECLARE_TABLE(neon)

std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> usable;
#if defined(__x86_64__)
  unsigned eax, ebx, ecx = 0, edx;
  __get_cpuid(1, &eax, &ebx, &ecx, &edx);  // older Clang has no name for F16C below
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (ecx & bit_F16C)) {
#if defined(PINTPOT_EMULATE_AVX512)
    usable.push_back(&avx512::kTable);
#elif !defined(PINTPOT_WITHOUT_avx512)
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
      usable.push_back(&avx512::kTable);
#endif
#ifndef PINTPOT_WITHOUT_avx2
    usable.push_back(&avx2::kTable);
#endif
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) usable.push_back(&neon::kTable);
#elif defined(__aarch64__) && defined(__APPLE__)
  usable.push_back(&neon::kTable);
#endif
  usable.push_back(&portable::kTable);
  return usable;
}

namespace {

[[noreturn]] void missing(const char* what, std::string_view name) {
  throw std::invalid_argument(std::string("no ") + what + " " + std::string(name) + " on this CPU");
}

template <class Entry>
const Entry& find(const Entry* entries, int count, const char* what, std::string_view name) {
  for (int i = 0; i < count; ++i) {
    if (name == entries[i].name) return entries[i];
  }
  missing(what, name);
}

}  // namespace

const Kernels& find_kernels(std::string_view instruction_set) {
  for (const Kernels* kernels : usable_kernels()) {
    if (instruction_set == kernels->name) return *kernels;
  }
  missing("instruction set", instruction_set);
}

const WeightKernels& find_weight_type(const Kernels& kernels, std::string_view name) {
  return find(kernels.weight_types, kernels.weight_type_count, "weight type", name);
}

const CodecKernels& find_codec(const Kernels& kernels, std::string_view name) {
  return find(kernels.attention->codecs, kernels.attention->codec_count, "KV codec", name);
}

}  // namespace pintpot
