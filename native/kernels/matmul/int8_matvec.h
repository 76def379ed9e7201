// Quantised weights times a few tokens, straight from the stored blocks, on int8 activations.
// With several tokens the vector units are the limit, so the tokens share all unpacking.
#pragma once

#include <utility>

#include "kernels/common.h"
#include "kernels/matmul/int8_activations.h"
#include "kernels/quants/quant.h"

namespace pintpot::ISA {

// 256 weights: several small blocks or one large one, with the codes that `dot_int8` takes.
template <class Q>
struct SuperBlock {
  static constexpr int kBlocks = kSuperBlock / Q::kWeights, kBytes = kBlocks * Q::kBytes;
  static constexpr int kScales = kSuperBlock / Q::kSubBlock;
  static constexpr uint8_t kBias = Q::kHasOffset || kSignedDot ? 0 : 1 << Q::kCodeBits;
  static constexpr int kCodeBits = Q::kCodeBits + !Q::kHasOffset;
  static constexpr bool kHasOffset = Q::kHasOffset || kBias;

  // `pair_of_halves` reads a little way past the scales.
  struct alignas(32) Scales {
    float scale[kScales], offset[kScales];

    INLINE F32x8 of_pair(int i) const {
      if (Q::kSubBlock == 16 && kBlocks > 1 && i % 4) {
        // A short row's were stored just now, and a load across two stores waits for both to land.
        const F32x8 x = load<F32x8>(scale + i / 4 * 8);
        return SHUFFLE(x, x, 2, 3, 2, 3, 6, 7, 6, 7);
      }
      return Q::kSubBlock == 32 ? repeat_pair(scale + i)
                                : pair_of_halves(scale + i / 4 * 8 + i % 4);
    }
  };

  static INLINE void find_scales(const uint8_t* first, Scales& out) {
    if constexpr (kBlocks == 1) {
      Q::scales(first, out.scale, out.offset);
    } else {
      Q::eight_scales(first, out.scale, out.offset);
    }
    UNROLL for (int i = 0; i < kScales; i += 8) {
      const F32x8 scale = load<F32x8>(out.scale + i);
      if constexpr (kBias) store(out.offset + i, scale * -float(kBias));
      if constexpr (Q::kSubBlock == 16) store(out.scale + i, sort_halves(scale));
    }
  }

  // Calls emit(i, first, second) with groups i and i + 1, interleaved.
  static INLINE void pairs(const uint8_t* first, const int8_t* codebook, auto emit) {
    if constexpr (requires { Q::kHasInterleavedPairs; }) {
      return Q::template interleaved_pairs<kBias>(first, codebook, emit);
    }
    Bytes even;
    UNROLL for (int b = 0; b < kBlocks; ++b) {
      Q::codes(first + b * Q::kBytes, codebook, [&](int i, Bytes codes) INLINED {
        codes += kBias;
        const int at = b * Q::kWeights / kGroup + i;
        if (at % 2) emit(at - 1, interleave(even, codes, false), interleave(even, codes, true));
        even = codes;
      });
    }
  }
};

// totals[token] += 256 weights times that token's activations
template <class Q, int kTokens>
INLINE void add_super_block(const uint8_t* weights, const int8_t* codebook,
                            const typename SuperBlock<Q>::Scales& scales,
                            const Int8Block* const* inputs, size_t index,
                            F32x8 (&totals)[kTokens]) {
  using Weights = SuperBlock<Q>;
  UNROLL for (int i = 0; Weights::kHasOffset && i < Weights::kScales; i += 8) {
    UNROLL for (int t = 0; t < kTokens; ++t) {
      const float* sums = Q::kSubBlock == 32 ? inputs[t][index].sums : inputs[t][index].half_sums;
      totals[t] = fma8(load<F32x8>(scales.offset + i), load<F32x8>(sums + i), totals[t]);
    }
  }
  Weights::pairs(weights, codebook, [&](int i, Bytes first, Bytes second) INLINED {
    const F32x8 scale = scales.of_pair(i);
    UNROLL for (int t = 0; t < kTokens; ++t) {
      const Int8Block& x = inputs[t][index];
      const I32x8 sums =
          dot_int8<Weights::kCodeBits>(first, load<Bytes>(x.codes + kGroup * i), second,
                                       load<Bytes>(x.codes + kGroup * (i + 1)));
      F32x8 total = fma8(to_floats(sums), scale * load<F32x8>(x.scales + 4 * i), totals[t]);
      keep_in_register(total);  // or GCC gathers the products first, and runs out of registers
      totals[t] = total;
    }
  });
}

// Adds up the lanes of up to eight rows' totals, all together.
INLINE void store_rows(const MatmulArgs& args, int token, int first_row, int rows,
                       F32x8 (&totals)[8]) {
  for (int r = rows; r < 8; ++r) totals[r] = F32x8{};
  const F32x8 sums = sum_each(totals) * args.matrix.scale;
  float* out = args.operands[token].output + first_row;
  if (rows == 8) return store(out, args.accumulate ? load<F32x8>(out) + sums : sums);
  for (int r = 0; r < rows; ++r) store_result(args, token, first_row + r, sums[r]);
}

template <class Q, int kTokens>
__attribute__((flatten)) void int8_matvec_rows(const MatmulArgs& args, int first_row, int end_row,
                                               int first_token) {
  using Weights = SuperBlock<Q>;
  constexpr size_t kBytes = Weights::kBytes;
  // Small blocks need not fill a row's last 256 columns. The products would wait for the scales, so
  // those are unpacked ahead: a row's at once if its blocks are small, or else the next block's.
  constexpr bool kSmall = Weights::kBlocks > 1;
  const Matrix matrix = args.matrix;
  const size_t super_blocks = (matrix.columns + kSuperBlock - 1) / kSuperBlock;
  const Int8Block* inputs[kTokens];
  UNROLL for (int t = 0; t < kTokens; ++t) {
    inputs[t] = static_cast<const Int8Block*>(args.operands[first_token + t].input);
  }
  uint8_t padded[kBytes];
  const bool narrow = kSmall && matrix.row_bytes < kBytes;
  if (narrow) std::memset(padded, 0, kBytes);
  typename Weights::Scales buffers[2], *scales = buffers, *next = buffers + 1;
  auto* const of_row = reinterpret_cast<typename Weights::Scales*>(args.scratch);
  const uint8_t* const last_block = matrix.data + end_row * matrix.row_bytes - Q::kBytes;
  if (!kSmall) Weights::find_scales(matrix.data + first_row * matrix.row_bytes, *scales);

  for (int row = first_row; row < end_row; row += 8) {
    const int rows = min(8, end_row - row);
    F32x8 results[kTokens][8];
    for (int r = 0; r < rows; ++r) {
      const uint8_t* weights = matrix.data + (row + r) * matrix.row_bytes;
      const uint8_t* const last_super_block = narrow ? padded : weights + matrix.row_bytes - kBytes;
      if (narrow) std::memcpy(padded + kBytes - matrix.row_bytes, weights, matrix.row_bytes);
      F32x8 totals[kTokens];
      UNROLL for (int t = 0; t < kTokens; ++t) totals[t] = F32x8{};
      for (size_t index = 0; kSmall && index < super_blocks; ++index) {
        const bool is_last = index + 1 == super_blocks;
        Weights::find_scales(is_last ? last_super_block : weights + index * kBytes, of_row[index]);
      }
      for (size_t index = 0; index < super_blocks; ++index, weights += kBytes) {
        prefetch_block<kBytes>(weights, kPrefetchAhead + kSmall * matrix.row_bytes);
        if constexpr (kSmall) {
          if (index + 1 == super_blocks) weights = last_super_block;
          scales = of_row + index;
        } else {
          Weights::find_scales(min(weights + kBytes, last_block), *next);
        }
        add_super_block<Q>(weights, matrix.codebook, *scales, inputs, index, totals);
        if constexpr (!kSmall) std::swap(scales, next);
      }
      UNROLL for (int t = 0; t < kTokens; ++t) results[t][r] = totals[t];
    }
    for (int t = 0; t < kTokens; ++t) store_rows(args, first_token + t, row, rows, results[t]);
  }
}

template <class Q>
void int8_matvec(const MatmulArgs& args) {
  constexpr int kTokens = 4;
  // With several passes, few enough rows at a time that later ones find them in the cache.
  const int rows = args.count > kTokens ? 16 : args.matrix.rows;
  for (int row = args.first_row; row < args.end_row; row += rows) {
    for (int token = 0; token < args.count; token += kTokens) {
      with_constant<kTokens>(args.count - token, [&]<int kCount>() {
        int8_matvec_rows<Q, kCount>(args, row, min(row + rows, args.end_row), token);
      });
    }
  }
}

}  // namespace pintpot::ISA
