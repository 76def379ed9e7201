#include "encoders/encode.h"

#include "runtime/dispatch.h"

namespace pintpot {

#define DECLARE_TABLE(isa)             \
  namespace isa {                      \
  extern const EncoderTable kEncoders; \
  }
DECLARE_TABLE(portable)
DECLARE_TABLE(avx2)
DECLARE_TABLE(avx512)
DECLARE_TABLE(neon)

std::span<const Encoder> encoders_for(std::string_view instruction_set) {
  find_kernels(instruction_set);  // throws if this CPU lacks it
  const EncoderTable* table = &portable::kEncoders;
#if defined(__x86_64__)
  if (instruction_set == "avx2") table = &avx2::kEncoders;
  if (instruction_set == "avx512") table = &avx512::kEncoders;
#elif defined(__aarch64__)
  if (instruction_set == "neon") table = &neon::kEncoders;
#endif
  return {table->entries, table->count};
}

}  // namespace pintpot
