#include "runtime/dispatch.h"

#include <stdexcept>
#include <string>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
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
DECLARE_TABLE(avx_vnni)
DECLARE_TABLE(avx512)
DECLARE_TABLE(neon)
DECLARE_TABLE(neon_i8mm)

namespace {

struct Features {
  bool avx2, avx_vnni, avx512, neon, neon_i8mm;
};

Features cpu_features() {
  Features has = {};
#if defined(__x86_64__)
  // Not __builtin_cpu_supports: older compilers have no name for AVX-VNNI, and zig lacks its
  // library.
  const auto all = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned eax, ebx, ecx, edx, saved;
  if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx)) return has;
  if (!all(ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return has;
  asm volatile("xgetbv" : "=a"(saved), "=d"(edx) : "c"(0));  // the registers that the OS saves
  if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) return has;
  has.avx2 = all(saved, 0x06) && all(ebx, bit_AVX2);
  has.avx512 = has.avx2 && all(saved, 0xe6) && all(ecx, bit_AVX512VNNI) &&
               all(ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  has.avx_vnni = has.avx2 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & 1 << 4);
#ifdef PINTPOT_EMULATE_AVX_VNNI
  has.avx_vnni = has.avx512;
#endif
#ifdef PINTPOT_EMULATE_AVX512
  has.avx512 = has.avx2;
#endif
#elif defined(__aarch64__) && defined(__linux__)
  has.neon = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  has.neon_i8mm = has.neon && (getauxval(AT_HWCAP2) & 1 << 13);  // HWCAP2_I8MM, in newer headers
#elif defined(__aarch64__) && defined(__APPLE__)
  int i8mm = 0;
  size_t size = sizeof i8mm;
  has.neon = true;
  has.neon_i8mm = !sysctlbyname("hw.optional.arm.FEAT_I8MM", &i8mm, &size, nullptr, 0) && i8mm;
#endif
  return has;
}

}  // namespace

std::vector<const Kernels*> usable_kernels() {
  [[maybe_unused]] static const Features has = cpu_features();
  std::vector<const Kernels*> usable;
#ifdef PINTPOT_HAS_avx512
  if (has.avx512) usable.push_back(&avx512::kTable);
#endif
#ifdef PINTPOT_HAS_avx_vnni
  if (has.avx_vnni) usable.push_back(&avx_vnni::kTable);
#endif
#ifdef PINTPOT_HAS_avx2
  if (has.avx2) usable.push_back(&avx2::kTable);
#endif
#ifdef PINTPOT_HAS_neon_i8mm
  if (has.neon_i8mm) usable.push_back(&neon_i8mm::kTable);
#endif
#ifdef PINTPOT_HAS_neon
  if (has.neon) usable.push_back(&neon::kTable);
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
