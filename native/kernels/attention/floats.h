// Flash attention over one page: scores, the online softmax, then the weighted values.
// Every query row that shares the KV head meets a strip of the page while it is in the cache.
#pragma once

#include <type_traits>

#include "kernels/attention/tiles.h"
#ifdef PINTPOT_INT16_GEMM
#include "kernels/attention/rounded_floats.h"
#endif

namespace pintpot::ISA {

template <class Codec, Side kSide>
void multiply_block(const BlockPass& pass, const float* a, const float* rescales, float* out) {
  const size_t depth = kSide == kKeys ? pass.head_size : kPageTokens;
  Prefetcher ahead = float_prefetcher(pass);
  for (int n = 0; n < (kSide == kKeys ? pass.tokens : pass.head_size); n += kStrip) {
    const uint8_t* strip = pass.block + sizeof(typename Codec::Element) * element(depth, 0, n);
    if constexpr (std::is_same_v<Codec, Fp8Codec>) {
      Codec::to_f16(strip, depth * kStrip, pass.scratch);
      strip = pass.scratch;
    }
    multiply_floats<typename Codec::Read, kSide>(pass, strip, n, a, rescales, out, ahead);
  }
}

// Not bf16, whose squares can leave the range of a float.
template <class Codec>
constexpr bool rounds(Path path) {
  return std::is_same_v<Codec, HalfCodec> && path == kGemm;
}

template <class Codec>
void pack_query_for_floats(float* query, int head_size, [[maybe_unused]] Path path) {
  if constexpr (std::is_same_v<Codec, Fp8Codec>) {
    scale_and_gate(query, Codec::kScale, nullptr, head_size, query);
  }
#ifdef PINTPOT_INT16_GEMM
  if (rounds<Codec>(path)) rounded::pack_query(query, head_size);
#endif
}

template <class Codec>
void score_float_keys(const BlockPass& pass, const float* queries, float* scores) {
#ifdef PINTPOT_INT16_GEMM
  if (rounds<Codec>(pass.path)) return rounded::score_keys(pass, queries, scores);
#endif
  multiply_block<Codec, kKeys>(pass, queries, nullptr, scores);
}

template <class Codec>
void sum_float_values(const BlockPass& pass, float* weights, const float* rescales, float* sums) {
  if constexpr (std::is_same_v<Codec, Fp8Codec>) {
    scale_and_gate(weights, Codec::kScale, nullptr, pass.rows * kPageTokens, weights);
  }
#ifdef PINTPOT_INT16_GEMM
  if (rounds<Codec>(pass.path)) return rounded::sum_values(pass, weights, rescales, sums);
#endif
  multiply_block<Codec, kValues>(pass, weights, rescales, sums);
}

// In two passes, so that the rows' long chains of dependent steps overlap.
inline void online_softmax(float* scores, int rows, int visible, SoftmaxState* softmaxes,
                           float* rescales) {
  for (int row = 0; row < rows; ++row) {
    float* own = scores + row * kPageTokens;
    for (int t = max(visible, 0); t < kPageTokens; ++t) own[t] = -__builtin_inff();
    const float before = softmaxes[row].highest;
    Floats peak = splat<Floats>(before);
    UNROLL for (int t = 0; t < kPageTokens; t += kLanes) peak = max(peak, load<Floats>(own + t));
    const float top = softmaxes[row].highest = reduce_max(peak);
    rescales[row] = top == before ? 1 : exp2(splat<Floats>(before - top))[0];
  }
  for (int row = 0; row < rows; ++row, scores += kPageTokens) {
    const float top = softmaxes[row].highest;
    Floats total = {};
    UNROLL for (int t = 0; t < kPageTokens; t += kLanes) {
      const Floats weights = exp2(load<Floats>(scores + t) - top);
      store(scores + t, weights);
      total += weights;
    }
    softmaxes[row].total = softmaxes[row].total * rescales[row] + sum(total);
  }
}

}  // namespace pintpot::ISA
