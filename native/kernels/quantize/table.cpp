// One instruction set's quantizers. List a type that `pintpot quantize` can write here.
#include PINTPOT_SIMD_HEADER

#include "kernels/quantize/ggml.h"
#include "kernels/quantize/turbo.h"

namespace pintpot::ISA {
namespace quantization {

template <class Type>
constexpr Quantizer entry(const char* name) {
  return {name, Type::kWeights, Type::kBytes, quantize_rows<Type>};
}

constexpr Quantizer kEntries[] = {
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

}  // namespace quantization

extern constinit const std::span<const Quantizer> kQuantizers = quantization::kEntries;

}  // namespace pintpot::ISA
