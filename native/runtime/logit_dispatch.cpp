#include <string_view>

#include "kernels/logits.h"
#include "runtime/dispatch.h"

namespace pintpot {

#define DECLARE_TABLE(isa)               \
  namespace isa {                        \
  extern const LogitKernels kLogitTable; \
  }
DECLARE_TABLE(portable)
DECLARE_TABLE(avx2)
DECLARE_TABLE(avx512)
DECLARE_TABLE(neon)

const LogitKernels& logit_kernels(const char* instruction_set) {
  [[maybe_unused]] const std::string_view name = find_kernels(instruction_set).name;
#if defined(__x86_64__)
  if (name == "avx512") return avx512::kLogitTable;
  if (name == "avx2") return avx2::kLogitTable;
#elif defined(__aarch64__)
  if (name == "neon") return neon::kLogitTable;
#endif
  return portable::kLogitTable;
}

}  // namespace pintpot
