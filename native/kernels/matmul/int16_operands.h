// The int16 GEMM's operands: rows of activations and of weights, with one scale for each row.
#pragma once

#include "kernels/quants/floats.h"
#include "kernels/quants/quant.h"

namespace pintpot::ISA::int16 {

constexpr int kTileRows = 4;

constexpr float kTokenNorm = 32000, kWeightNorm = 64000;
constexpr float kMaxWeight = 16000;
// An activation up to this, plus any weight, fits an int16.
constexpr float kTokenHeadroom = 16500;

// What follows a token's codes.
struct RowTrailer {
  float scale;
  uint32_t correction;  // Winograd's: the sum over groups of the first half times the second
  bool has_headroom;
};

// Each group is in the same shuffled order as the weights'.
inline void quantize_row(const float* x, int count, uint8_t* out) {
  Floats squares = {}, peaks = {};
  for (int i = 0; i < count; i += kLanes) {
    squares = fma(load<Floats>(x + i), load<Floats>(x + i), squares);
    peaks = max(peaks, abs(load<Floats>(x + i)));
  }
  const float row_scale = __builtin_sqrtf(sum(squares)) / kTokenNorm;
  // Below this the squares have underflowed, and the norm means nothing.
  const float factor = row_scale > 1e-20f ? 1 / row_scale : 0;
  U32x8 correction = {};
  for (int i = 0; i < count; i += kGroup) {
    const U16x16 first = round_to_int16(x + i, factor), second = round_to_int16(x + i + 8, factor);
    store(out + 2 * i, first);
    store(out + 2 * i + 32, second);
    correction += dot_int16(first, second);
  }
  store(out + 2 * count,
        RowTrailer{row_scale, sum8(correction), reduce_max(peaks) * factor <= kTokenHeadroom});
}

// Where up to four rows of weights go.
struct UnpackedTile {
  uint8_t* codes;  // [group][row][32]
  float* row_scales;
  uint32_t* corrections;
  float* work;  // twice quantized_bytes(columns)
};

using UnpackRows = void (*)(const Matrix&, int first_row, int rows, const UnpackedTile&);

// Returns the row's scale.
template <class Q>
INLINE float unpack_scales(const uint8_t* first, int blocks, int sub_blocks, float* scales) {
  store(scales + sub_blocks - 8, F32x8{});
  int b = 0;
  if constexpr (constexpr int kBlocks = kSuperBlock / Q::kWeights; kBlocks > 1) {
    for (; b + kBlocks <= blocks; b += kBlocks) {
      Q::eight_scales(first + b * Q::kBytes, scales + b * Q::kScales, nullptr);
    }
  }
  for (; b < blocks; ++b) Q::scales(first + b * Q::kBytes, scales + b * Q::kScales, nullptr);

  F32x8 squares = {}, peaks = {};
  for (int i = 0; i < sub_blocks; i += 8) {
    const F32x8 peak = load<F32x8>(scales + i) * float(1 << Q::kCodeBits);
    squares = fma8(peak, peak, squares);
    peaks = max(peaks, abs8(peak));
  }
  return max(reduce_max8(peaks) / kMaxWeight,
             __builtin_sqrtf(sum8(squares) * Q::kSubBlock) / kWeightNorm);
}

// Each becomes a pair of equal int16, which broadcasts with a plain load.
template <class Q>
INLINE void round_scales(float row_scale, int sub_blocks, float* scales) {
  const float factor = (row_scale > 1e-20f ? 1 / row_scale : 0) * (1 << Q::kCodeBits);
  for (int i = 0; i < sub_blocks; i += 8) {
    store(scales + i, repeat_int16(round8(load<F32x8>(scales + i) * factor)));
  }
}

// Each stage is done for every row before the next, so that one row's waits overlap another's.
template <class Q>
__attribute__((flatten)) void unpack_rows(const Matrix& matrix, int first_row, int rows,
                                          const UnpackedTile& to) {
  static_assert(!Q::kHasOffset);
  const size_t row_bytes = matrix.row_bytes;
  const uint8_t* const first = matrix.data + first_row * row_bytes;
  const int blocks = matrix.columns / Q::kWeights, sub_blocks = (blocks * Q::kScales + 7) / 8 * 8;
  const int8_t* const codebook = matrix.codebook;
  for (int r = 0; r < rows; ++r) {
    to.row_scales[r] =
        unpack_scales<Q>(first + r * row_bytes, blocks, sub_blocks, to.work + sub_blocks * r);
  }
  for (int r = 0; r < rows; ++r)
    round_scales<Q>(to.row_scales[r], sub_blocks, to.work + sub_blocks * r);

  const size_t ahead = max(4 * row_bytes, kPrefetchAhead);
  for (int r = 0; r < rows; ++r) {
    const uint8_t* block = first + r * row_bytes;
    const float* scales = to.work + sub_blocks * r;
    uint8_t* out = to.codes + 64 * r;
    U32x8 correction = {};
    for (int b = 0; b < blocks; ++b) {
      prefetch_block<Q::kBytes>(block, ahead);
      Q::codes(block, codebook, [&](int i, Bytes codes) {
        const U16x16 scale =
            U16x16(Q::kSubBlock == 32 ? splat<F32x8>(scales[i]) : four_of_each(scales + 2 * i));
        U16x16 halves[2];
        UNROLL for (int half = 0; half < 2; ++half) {
          halves[half] = scale_bytes(codes, half, 15 - Q::kCodeBits, scale);
          store(out + 64 * kTileRows * i + 32 * half, halves[half]);
        }
        correction += dot_int16(halves[0], halves[1]);
        keep_in_register(correction);
      });
      block += Q::kBytes, out += 2 * kTileRows * Q::kWeights, scales += Q::kScales;
    }
    to.corrections[r] = sum8(correction);
  }
}

// For F32, F16 and BF16. The matrix's `columns` have been padded to whole groups.
template <class Type>
void unpack_float_rows(const Matrix& padded, int first_row, int rows, const UnpackedTile& to) {
  Matrix stored = padded;
  stored.columns = padded.row_bytes / Type::kBytes;
  float* const x = to.work;
  for (int r = 0; r < rows; ++r) {
    std::memset(x + padded.columns - kGroup, 0, kGroup * sizeof(float));
    dequantize_float_row<Type>(stored, first_row + r, x);
    Floats squares[2] = {}, peaks = {};
    for (int i = 0; i < padded.columns; i += 2 * kLanes) {
      const Floats a = load<Floats>(x + i), b = load<Floats>(x + i + kLanes);
      squares[0] = fma(a, a, squares[0]), squares[1] = fma(b, b, squares[1]);
      peaks = max(peaks, max(abs(a), abs(b)));
    }
    const float norm = __builtin_sqrtf(sum(squares[0] + squares[1]));
    const float scale = to.row_scales[r] = max(reduce_max(peaks) / kMaxWeight, norm / kWeightNorm);
    const float factor = scale > 1e-20f ? 1 / scale : 0;
    uint8_t* const out = to.codes + 64 * r;
    U32x8 correction = {};
    for (int i = 0; i < padded.columns; i += kGroup) {
      const U16x16 a = round_to_int16(x + i, factor), b = round_to_int16(x + i + 8, factor);
      store(out + 2 * kTileRows * i, a);
      store(out + 2 * kTileRows * i + 32, b);
      correction += dot_int16(a, b);
    }
    to.corrections[r] = sum8(correction);
  }
}

}  // namespace pintpot::ISA::int16
