// The products of transposed weights and tokens, which the int8 GEMM and its matvec share.
#pragma once

#include "kernels/common.h"
#include "kernels/matmul/int8_tokens.h"
#include "kernels/quants/quant.h"

namespace pintpot::ISA::int8 {

// How a type's weights lie in a ColumnGroup. Types that agree in this share their inner loops.
struct Format {
  int sub_block;
  bool has_offset;  // if not, the codes carry kBias
  int code_bits;    // 8 wherever the dot product does not care
};

// An offset that only centres the codes becomes kBias, if it is that already or if codes of all
// eight bits cost nothing.
template <class Q>
constexpr bool kCentres = Q::kZeroPoint != 0 && (kFusedDot || Q::kZeroPoint == kBias);

template <class Q>
constexpr Format kFormatOf = {Q::kSubBlock, Q::kHasOffset && !kCentres<Q>,
                              kFusedDot ? 8 : Q::kCodeBits};

template <class Q>
constexpr int kSuperBlockBytes = kSuperBlock / Q::kWeights * Q::kBytes;

// For a type with no `columns`: each row is unpacked as usual, and the results are transposed.
template <class Q>
INLINE void transpose_unpacked(const uint8_t* first, size_t stride, const int8_t* codebook,
                               auto emit) {
  constexpr int kScales = kSuperBlock / Q::kSubBlock, kEach = kGroup / Q::kSubBlock;
  struct Row {
    Bytes codes[kGroups];
    float scales[kScales], offsets[kScales];
  } rows[kLanes];
  for (Row& row : rows) {
    if constexpr (Q::kWeights == kSuperBlock) {
      Q::scales(first, row.scales, row.offsets);
    } else {
      Q::eight_scales(first, row.scales, row.offsets);
    }
    UNROLL for (int b = 0; b < kSuperBlock / Q::kWeights; ++b) {
      Q::codes(first + b * Q::kBytes, codebook, [&](int i, Bytes codes) INLINED {
        row.codes[b * Q::kWeights / kGroup + i] = codes;
      });
    }
    first += stride;
  }
  const Columns from = {reinterpret_cast<const uint8_t*>(rows), sizeof *rows};
  Words scales[kScales / 8][8], offsets[kScales / 8][8];
  for (int i = 0; i < kScales; i += 8) {
    from.read_group(offsetof(Row, scales) + 4 * i, scales[i / 8]);
    if (kFormatOf<Q>.has_offset) from.read_group(offsetof(Row, offsets) + 4 * i, offsets[i / 8]);
  }
  for (int i = 0; i < kGroups; ++i) {
    ColumnGroup group;
    from.read_group(kGroup * i, group.codes);
    UNROLL for (int half = 0; half < kEach; ++half) {
      const unsigned at = kEach * i + half;
      group.scales[half] = Floats(scales[at / 8][at % 8]);
      if (kFormatOf<Q>.has_offset) group.offsets[half] = Floats(offsets[at / 8][at % 8]);
    }
    emit(i, group);
  }
}

// From the codes that Q emits to kFormatOf<Q>.
template <class Q>
INLINE void centre(ColumnGroup& group) {
  if constexpr (!kFormatOf<Q>.has_offset) {
    using Octets = uint8_t __attribute__((vector_size(sizeof(Words))));
    // Codes are doubled if their centre lies between two of them.
    constexpr int kFactor = Q::kZeroPoint == int(Q::kZeroPoint) ? 1 : 2;
    constexpr uint8_t kShift = kBias - int(kFactor * Q::kZeroPoint);
    UNROLL for (Words& codes : group.codes) codes = Words(Octets(codes * kFactor) + kShift);
    UNROLL for (int half = 0; half < kGroup / Q::kSubBlock; ++half) group.scales[half] *=
        1.f / kFactor;
  }
}

// Calls emit(i, group i in kFormatOf<Q>) for a super-block of kLanes rows. A type with `columns`
// stops after `groups`.
template <class Q>
INLINE void for_groups(const uint8_t* first, size_t stride, const int8_t* codebook, int groups,
                       auto emit) {
  auto centred = [&](int i, ColumnGroup& group) INLINED {
    centre<Q>(group);
    emit(i, group);
  };
  if constexpr (requires { Q::kHasColumns; }) {
    Q::columns({first, stride}, groups, centred);
  } else {
    transpose_unpacked<Q>(first, stride, codebook, centred);
  }
}

// Only the scales and offsets that the format has. A plain assignment would keep `from` in memory.
template <Format kFormat>
INLINE void copy_group(const ColumnGroup& from, ColumnGroup& to) {
  UNROLL for (int word = 0; word < kGroupWords; ++word) to.codes[word] = from.codes[word];
  UNROLL for (int half = 0; half < kGroup / kFormat.sub_block; ++half) {
    to.scales[half] = from.scales[half];
    if constexpr (kFormat.has_offset) to.offsets[half] = from.offsets[half];
  }
}

#ifdef PINTPOT_I8MM
// The GEMM's tile has eight bytes of each of two rows in a vector, in place of four of every row.
INLINE void arrange_for_gemm(ColumnGroup& group) {
  UNROLL for (int word = 0; word < kGroupWords; word += 2) {
    const Words a = group.codes[word], b = group.codes[word + 1];
    group.codes[word] = zip<uint32_t, false>(a, b);
    group.codes[word + 1] = zip<uint32_t, true>(a, b);
  }
}

// `add_products` for that tile, two tokens by two rows at a time. The sums all start alike.
template <int kFirst, int kEnd, int kTokens, int kVectors>
INLINE void add_squares(const ColumnGroup* weights, const TokenGroup* const (&tokens)[kTokens],
                        Ints (&sums)[kTokens][kVectors]) {
  constexpr int kPairs = (kTokens + 1) / 2;
  Ints squares[kPairs][2 * kVectors];
  UNROLL for (auto& pair : squares) UNROLL for (Ints& square : pair) square = sums[0][0];
  UNROLL for (int word = kFirst; word < kEnd; word += 2) {
    UNROLL for (int p = 0; p < kPairs; ++p) {
      const Words x = load_eights(tokens[2 * p]->codes + 4 * word,
                                  tokens[min(2 * p + 1, kTokens - 1)]->codes + 4 * word);
      UNROLL for (int i = 0; i < 2 * kVectors; ++i) {
        squares[p][i] = add_square(squares[p][i], x, weights[i / 2].codes[word + i % 2]);
      }
    }
  }
  UNROLL for (int t = 0; t < kTokens; ++t) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const Words a = Words(squares[t / 2][2 * v]), b = Words(squares[t / 2][2 * v + 1]);
      sums[t][v] = Ints(t % 2 ? zip<uint64_t, true>(a, b) : zip<uint64_t, false>(a, b));
    }
  }
}
#else
INLINE void arrange_for_gemm(ColumnGroup&) {}
#endif

// sums[t][v] += the products of words [kFirst, kEnd) of weights[v] and of each token.
template <int kFirst, int kEnd, Format kFormat, int kTokens, int kVectors>
INLINE void add_products(const ColumnGroup* weights, const TokenGroup* const (&tokens)[kTokens],
                         Ints (&sums)[kTokens][kVectors]) {
#ifdef PINTPOT_NARROW_SUMS
  // Small codes let several products add up in int16, before they need widening. Taking the bias
  // off first doubles that number: a sum may wrap round on the way, so long as it ends in range.
  constexpr int kLargest = kFormat.has_offset ? (1 << kFormat.code_bits) - 1 : kBias;
  constexpr int kFitting = 32767 / (2 * 127 * kLargest);
  constexpr int kRun = kFitting < kEnd - kFirst ? kFitting : kEnd - kFirst;
  static_assert(kFormat.has_offset || (kFormat.code_bits == 6 && kEnd - kFirst == 4));
  UNROLL for (int first = kFirst; first < kEnd; first += kRun) {
    U16x16 narrow[kTokens][kVectors];
    U16x16 starts[kTokens] = {};
    UNROLL for (int t = 0; t < kTokens; ++t) {
      if (!kFormat.has_offset) starts[t] = U16x16(load_word(tokens[t]->half_starts + kFirst / 4));
    }
    UNROLL for (int word = first; word < first + kRun; ++word) {
      Words x[kTokens];
      UNROLL for (int t = 0; t < kTokens; ++t) x[t] = load_word(tokens[t]->codes + 4 * word);
      UNROLL for (int v = 0; v < kVectors; ++v) {
        Words w = weights[v].codes[word];
        keep_in_order(w);
        UNROLL for (int t = 0; t < kTokens; ++t) {
          narrow[t][v] = (word == first ? starts[t] : narrow[t][v]) + dot_pairs(w, x[t]);
          keep_in_order(narrow[t][v]);
        }
      }
    }
    UNROLL for (int t = 0; t < kTokens; ++t) {
      UNROLL for (int v = 0; v < kVectors; ++v) sums[t][v] += add_pairs(narrow[t][v]);
    }
  }
#else
#ifdef PINTPOT_I8MM
  if constexpr (kVectors > 1) return add_squares<kFirst, kEnd>(weights, tokens, sums);
#endif
  UNROLL for (int word = kFirst; word < kEnd; ++word) {
    UNROLL for (int t = 0; t < kTokens; ++t) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[t][v] = add_dots<kVectors>(sums[t][v], weights[v].codes[word], tokens[t]->codes, word);
      }
    }
  }
#endif
}

template <Format kFormat, int kHalf, int kTokens, int kVectors>
INLINE void add_sub_block(const ColumnGroup* weights, const TokenGroup* const (&tokens)[kTokens],
                          Floats (*__restrict totals)[kVectors]) {
  constexpr int kWords = kFormat.sub_block / 4;
  constexpr bool kWhole = kFormat.sub_block == kGroup;
  Ints sums[kTokens][kVectors];
  UNROLL for (int t = 0; t < kTokens; ++t) {
    const int32_t start = kNarrowSums                    ? 0
                          : kFormat.has_offset || !kBias ? kMagicBits
                          : kWhole                       ? tokens[t]->start
                                                         : tokens[t]->half_starts[kHalf];
    UNROLL for (Ints& sum : sums[t]) sum = splat<Ints>(start);
  }
  add_products<kHalf * kWords, (kHalf + 1) * kWords, kFormat>(weights, tokens, sums);
  UNROLL for (int t = 0; t < kTokens; ++t) {
    const TokenGroup& x = *tokens[t];
    const Floats scale = splat<Floats>(x.scale), first_half = splat<Floats>(x.first_half_sum);
    const Floats sum = kWhole ? splat<Floats>(x.sum) : kHalf ? x.sum - first_half : first_half;
    UNROLL for (int v = 0; v < kVectors; ++v) {
      // Whatever need not wait for the sums goes first.
      Floats total = totals[t][v];
      if constexpr (kFormat.has_offset) total = fma(weights[v].offsets[kHalf], sum, total);
      if constexpr (kNarrowSums) {  // for which adding kMagicBits would cost as much as converting
        totals[t][v] = fma(as_floats(sums[t][v]), scale * weights[v].scales[kHalf], total);
      } else {
        const Floats biased = Floats(sums[t][v]);
        const Floats scaled =
            kFusedFma ? fma(biased, scale, splat<Floats>(x.unbias)) : (biased - kMagic) * scale;
        totals[t][v] = fma(scaled, weights[v].scales[kHalf], total);
      }
    }
  }
  // With several vectors the sums take all the registers, so the totals stay in memory. Clang
  // needs their address to see that.
  if constexpr (kVectors > 1) asm volatile("" : : "r"(totals) : "memory");
}

// totals[t][v] += weights[v] times tokens[t]. Each token has the same operations in the same order,
// whatever kTokens is.
template <Format kFormat, int kTokens, int kVectors>
INLINE void add_group(const ColumnGroup* weights, const TokenGroup* const (&tokens)[kTokens],
                      Floats (*totals)[kVectors]) {
  add_sub_block<kFormat, 0>(weights, tokens, totals);
  if constexpr (kFormat.sub_block < kGroup) add_sub_block<kFormat, 1>(weights, tokens, totals);
}

// `groups` are a block's, of which only the one that has the token's residual is read.
template <Format kFormat, int kVectors>
INLINE void add_residual(const ColumnGroup (*groups)[kVectors], const TokenBlock& block,
                         Floats (*totals)[kVectors]) {
  const TokenGroup* const residual[] = {&block.residual};
  if (block.refined() >= 0) add_group<kFormat>(groups[block.refined()], residual, totals);
}

}  // namespace pintpot::ISA::int8
