// The GEMM's two sides: rows of activations and of weights as int16, each with one unit.
#pragma once

#include "kernels/quants/floats.h"
#include "kernels/quants/quant.h"

namespace pintpot::ISA {

constexpr int kTileRows = 4;

constexpr float kTokenLength = 32000, kWeightLength = 64000;
// The largest weight: twice this must fit an int16 too, for the scale of a type with offsets.
constexpr float kWeightPeak = 16000;
// An activation up to this, plus any weight, fits an int16.
constexpr float kTokenHeadroom = 16500;

// What follows a token's codes.
struct Ending {
  float unit;
  uint32_t crossing;  // the sum over groups of the first half times the second
  bool has_headroom;
};

// Each group is in the same shuffled order as the weights'.
inline void quantize_to_shorts(const float* x, int count, uint8_t* out) {
  Floats squares = {}, peaks = {};
  for (int i = 0; i < count; i += kLanes) {
    squares = fma(load<Floats>(x + i), load<Floats>(x + i), squares);
    peaks = max(peaks, abs(load<Floats>(x + i)));
  }
  const float unit = __builtin_sqrtf(sum(squares)) / kTokenLength;
  // Below this the squares have underflowed, and the length means nothing.
  const float factor = unit > 1e-20f ? 1 / unit : 0;
  U32x8 crossing = {};
  for (int i = 0; i < count; i += kGroup) {
    const U16x16 first = round_to_shorts(x + i, factor),
                 second = round_to_shorts(x + i + 8, factor);
    store(out + 2 * i, first);
    store(out + 2 * i + 32, second);
    crossing += dot_shorts(first, second);
  }
  store(out + 2 * count, Ending{unit, sum8(crossing), highest(peaks) * factor <= kTokenHeadroom});
}

// Where up to four rows of weights go.
struct Unpacked {
  uint8_t* codes;  // [group][row][32]
  float* units;
  uint32_t* crossings;
  float* work;  // twice quantized_bytes(columns)
};

using UnpackRows = void (*)(const Matrix&, int first_row, int rows, const Unpacked&);

// Writes a row's scales, then its offsets, as pairs of equal int16: a pair broadcasts with a plain
// load. Returns their unit.
template <class Q>
INLINE float unpack_scales(const uint8_t* first, int blocks, int runs, float* scales) {
  float* const offsets = scales + runs;
  store(scales + runs - 8, F32x8{});
  if (Q::kHasOffset) store(offsets + runs - 8, F32x8{});
  int b = 0;
  if constexpr (constexpr int kBlocks = kChunk / Q::kWeights; kBlocks > 1) {
    for (; b + kBlocks <= blocks; b += kBlocks) {
      Q::eight_scales(first + b * Q::kBytes, scales + b * Q::kScales, offsets + b * Q::kScales);
    }
  }
  for (; b < blocks; ++b) {
    Q::scales(first + b * Q::kBytes, scales + b * Q::kScales, offsets + b * Q::kScales);
  }

  constexpr float kCodeLimit = 1 << Q::kCodeBits;
  F32x8 squares = {}, peaks = {};
  for (int i = 0; i < runs; i += 8) {
    F32x8 peak = load<F32x8>(scales + i) * kCodeLimit;
    if constexpr (Q::kHasOffset) {
      peak = max(abs8(load<F32x8>(offsets + i)), abs8(load<F32x8>(offsets + i) + peak));
    }
    squares = fma8(peak, peak, squares);
    peaks = max(peaks, Q::kHasOffset ? peak : abs8(peak));
  }
  return max(highest8(peaks) / kWeightPeak,
             __builtin_sqrtf(sum8(squares) * Q::kRun) / kWeightLength);
}

template <class Q>
INLINE void round_scales(float unit, int runs, float* scales) {
  const float factor = unit > 1e-20f ? 1 / unit : 0;
  auto to_pairs = [](float* at, float by) {
    store(at, repeat_shorts(round8(load<F32x8>(at) * by)));
  };
  for (int i = 0; i < runs; i += 8) {
    to_pairs(scales + i, factor * (1 << Q::kCodeBits));
    if (Q::kHasOffset) to_pairs(scales + runs + i, factor);
  }
}

// Each stage is done for every row before the next, so that one row's waits overlap another's.
template <class Q>
__attribute__((flatten)) void unpack_rows(const Matrix& matrix, int first_row, int rows,
                                          const Unpacked& to) {
  const size_t row_bytes = matrix.row_bytes;
  const uint8_t* const first = matrix.data + first_row * row_bytes;
  const int blocks = matrix.columns / Q::kWeights, runs = (blocks * Q::kScales + 7) / 8 * 8;
  const int8_t* const codebook = matrix.codebook;
  for (int r = 0; r < rows; ++r) {
    to.units[r] = unpack_scales<Q>(first + r * row_bytes, blocks, runs, to.work + 2 * runs * r);
  }
  for (int r = 0; r < rows; ++r) round_scales<Q>(to.units[r], runs, to.work + 2 * runs * r);

  const size_t ahead = max(4 * row_bytes, kPrefetchAhead);
  for (int r = 0; r < rows; ++r) {
    const uint8_t* block = first + r * row_bytes;
    const float *scales = to.work + 2 * runs * r, *offsets = scales + runs;
    uint8_t* out = to.codes + 64 * r;
    U32x8 crossing = {};
    for (int b = 0; b < blocks; ++b) {
      prefetch_block<Q::kBytes>(block, ahead);
      Q::codes(block, codebook, [&](int i, Bytes codes) {
        auto spread = [&](const float* pairs) {
          return U16x16(Q::kRun == 32 ? splat<F32x8>(pairs[i]) : four_of_each(pairs + 2 * i));
        };
        const U16x16 scale = spread(scales), offset = Q::kHasOffset ? spread(offsets) : U16x16{};
        // Unsigned codes can be raised as they are: no bit crosses into the next byte.
        constexpr int kEarly = Q::kHasOffset ? 7 - Q::kCodeBits : 0;
        codes = Bytes(U16x16(codes) << kEarly);
        U16x16 halves[2];
        UNROLL for (int half = 0; half < 2; ++half) {
          halves[half] = scale_bytes(codes, half, 15 - Q::kCodeBits - kEarly, scale) + offset;
          store(out + 64 * kTileRows * i + 32 * half, halves[half]);
        }
        if constexpr (!kFusedDot) {
          crossing += dot_shorts(halves[0], halves[1]);
          keep_in_register(crossing);
        }
      });
      block += Q::kBytes, out += 2 * kTileRows * Q::kWeights, scales += Q::kScales,
          offsets += Q::kScales;
    }
    to.crossings[r] = sum8(crossing);
  }
}

// For F32, F16 and BF16. The matrix's `columns` have been padded to whole groups.
template <class Type>
void round_rows(const Matrix& padded, int first_row, int rows, const Unpacked& to) {
  Matrix stored = padded;
  stored.columns = padded.row_bytes / Type::kBytes;
  float* const x = to.work;
  for (int r = 0; r < rows; ++r) {
    std::memset(x + padded.columns - kGroup, 0, kGroup * sizeof(float));
    decode_float_row<Type>(stored, first_row + r, x);
    Floats squares[2] = {}, peaks = {};
    for (int i = 0; i < padded.columns; i += 2 * kLanes) {
      const Floats a = load<Floats>(x + i), b = load<Floats>(x + i + kLanes);
      squares[0] = fma(a, a, squares[0]), squares[1] = fma(b, b, squares[1]);
      peaks = max(peaks, max(abs(a), abs(b)));
    }
    const float length = __builtin_sqrtf(sum(squares[0] + squares[1]));
    const float unit = to.units[r] = max(highest(peaks) / kWeightPeak, length / kWeightLength);
    const float factor = unit > 1e-20f ? 1 / unit : 0;
    uint8_t* const out = to.codes + 64 * r;
    U32x8 crossing = {};
    for (int i = 0; i < padded.columns; i += kGroup) {
      const U16x16 a = round_to_shorts(x + i, factor), b = round_to_shorts(x + i + 8, factor);
      store(out + 2 * kTileRows * i, a);
      store(out + 2 * kTileRows * i + 32, b);
      crossing += dot_shorts(a, b);
    }
    to.crossings[r] = sum8(crossing);
  }
}

}  // namespace pintpot::ISA
