// One instruction set's table of the encoders in encoders/. Compiled once for each header in simd/.
#include PINTPOT_SIMD_HEADER

#include "kernels/quantize/ggml.h"
#include "kernels/quantize/turbo.h"

namespace pintpot::ISA {
namespace encoding {

template <class Type>
constexpr Encoder entry(const char* name) {
  return {name, Type::kWeights, Type::kBytes, encode_rows<Type>};
}

constexpr Encoder kEntries[] = {
    entry<Q8_0>("Q8_0"),
    entry<Q6_K>("Q6_K"),
    entry<Q5_1>("Q5_1"),
    entry<Q5_0>("Q5_0"),
    entry<WithMinimums<5>>("Q5_K"),
    entry<TQ4_1S>("TQ4_1S"),
    entry<WithMinimums<4>>("Q4_K"),
    entry<IQ4_NL>("IQ4_NL"),
    entry<IQ4_XS>("IQ4_XS"),
    entry<Q3_K>("Q3_K"),
};

}  // namespace encoding

extern constinit const std::span<const Encoder> kEncoders = encoding::kEntries;

}  // namespace pintpot::ISA
