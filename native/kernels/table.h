// What the kernels offer, whatever the instruction set. Each .cpp file under kernels/ fills a
// table, and is compiled for each set that has its own. The rest of the native code calls through
// those tables.
//
// Kernels trust their arguments: ops/ checks every shape before it calls one. No address depends
// on the bytes of a weight, other than a codebook index, which has too few bits to leave the table.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace pintpot {

constexpr int kPageTokens = 64;
constexpr int kShortSpan = 8;
// Quantised rows, attention heads and DeltaNet heads come in whole groups of this many values.
constexpr int kGroup = 32;
constexpr int kMaxHeadSize = 1024;
// Row ranges that are multiples of this waste nothing in any tile.
constexpr int kRowGrain = 16;
// The same for the GEMMs of quantised weights.
constexpr int kGemmRows = 64;

// Tokens of short spans always take the matvec, and those of long spans the GEMM. Either gives a
// token the same bits whatever other tokens it is multiplied with.
enum Path { kMatvec, kGemm };

// Factors kept apart from the weights, one for each block of a matrix.
struct BlockScales {
  const float* values = nullptr;
  int rows = 0, columns = 0;  // of a block
  int across = 0;

  const float* of_row(int row) const { return values + size_t(row / rows) * across; }
};

struct Matrix {
  const uint8_t* data;
  size_t row_bytes;
  int rows, columns;
  const int8_t* codebook;
  float scale = 1;          // on every weight of a quantised matrix
  BlockScales blocks = {};  // FP8 has these instead
};

// What a matmul reads: the floats, or the result of its path's `quantize` for that format. kRotated
// is made from the result of `rotate`.
enum InputFormat { kInt8, kInterleaved, kInt16, kRotated, kFloats };
constexpr int kQuantizedFormats = kFloats;

// One token's input and output in a matmul.
struct Operand {
  const void* input;  // in the form that the matrix's type asks for
  float* output;      // indexed by row
};

struct MatmulArgs {
  Matrix matrix;
  int first_row, end_row;
  const Operand* operands;
  int count;
  bool accumulate;
  uint8_t* scratch;               // matmul_scratch_bytes(columns), for this thread alone
  const uint8_t* next = nullptr;  // a hint: the weights that this thread will read after these
};

// Room for a token in any format. The int8 ones come in whole super-blocks.
constexpr int kSuperBlock = 256, kQuantizedBlockBytes = 576;
constexpr size_t quantized_bytes(int columns) {
  return (size_t(columns) + kSuperBlock - 1) / kSuperBlock * kQuantizedBlockBytes + 64;
}
constexpr size_t kPanelBytes = 240 << 10;
constexpr size_t matmul_scratch_bytes(int columns) {
  return kPanelBytes + (kRowGrain + 1) * quantized_bytes(columns);
}

struct WeightKernels {
  const char* name;
  int block_weights, block_bytes, codebook_bytes;
  void (*dequantize_row)(const Matrix&, int row, float* out);
  void (*multiply[2])(const MatmulArgs&);
  InputFormat input[2] = {kFloats, kFloats};
  bool scales_blocks = false;

  bool is_float() const { return block_weights == 1; }
};

// One DeltaNet value head over one span. A slot keeps the head's state as it was before the last
// few tokens, and their updates in a journal, so that rewinding only shortens the journal.
struct DeltaScan {
  int size, tokens;
  float* state;    // [size / kGroup][size keys][kGroup values]
  float* journal;  // [kShortSpan] of {key[size], delta[size], decay}
  int pending;     // entries in the journal on entry; min(tokens, kShortSpan) are left in it
  const float *queries, *keys;  // [tokens][size]
  float* values;                // likewise; the results replace them
  const float *decays, *betas;  // [tokens]
  float* scratch;               // delta_scratch_floats(size, tokens)
};

constexpr size_t journal_entry_floats(int size) { return 2 * size_t(size) + 16; }
constexpr size_t delta_scratch_floats(int size, int tokens) {
  return size_t(size) * kGroup + journal_entry_floats(size) + tokens;
}

// The output head's small copy takes 3.5 bits a weight, in tiles of this many rows.
constexpr int kCoarseRows = 16;
static_assert(kRowGrain % kCoarseRows == 0);
constexpr size_t coarse_bytes(size_t rows, size_t columns) {
  return (rows + kCoarseRows - 1) / kCoarseRows * columns * 7;
}
constexpr size_t coarse_input_bytes(size_t columns) { return 4 * columns; }

struct CoarseArgs {
  const uint8_t* copy;
  int columns, first_row, end_row;  // the first is a multiple of kCoarseRows
  const Operand* operands;
  int count;
  float margin;  // each output is an estimate plus this many of its standard deviations
};

// `dither` has a value within +-0.5 for each column.
struct CoarseHeadKernels {
  void (*pack)(const float* rows, int columns, const float* dither, uint8_t* tile);
  void (*prepare)(const float* x, int columns, const float* dither, uint8_t* input);
  void (*bound)(const CoarseArgs&);
};

// A gated linear unit, as in ops.py. These defaults are SwiGLU.
struct Glu {
  float slope = 1, cubic = 0, limit = __builtin_inff(), offset = 0;
};

// Each part has a source file of its own.
struct AttentionKernels;  // in attention/table.h
struct VisionKernels;     // in vision/table.h
struct LogitKernels;      // in logits.h
struct Quantizer;         // in quantize/table.h

struct Kernels {
  const char* name;
  const WeightKernels* weight_types;
  int weight_type_count;
  const AttentionKernels* attention;
  const VisionKernels* vision;
  const LogitKernels* logits;
  const std::span<const Quantizer>* quantizers;
  CoarseHeadKernels coarse_head;

  // By path and format. Null where no type reads that pair.
  void (*quantize[2][kQuantizedFormats])(const float* x, int count, uint8_t* out);
  // Each 32 values, into the basis and order of the TurboQuant types' codes.
  void (*rotate)(const float* x, int count, float* out);
  void (*rms_norm)(const float* x, const float* weight, float epsilon, int count, float* out);
  // x *= length / sqrt(sum of squares + epsilon)
  void (*l2_norm)(float* x, int count, float length, float epsilon);
  // out = glu(gate, up) * factor
  void (*glu)(const Glu&, const float* gate, const float* up, float factor, int count, float* out);
  // x = cap * tanh(x / cap), but -inf, which marks a logit that was left out, stays
  void (*soft_cap)(float* x, float cap, int count);
  // out = x * factor, times sigmoid(gate) unless that is null
  void (*scale_and_gate)(const float* x, float factor, const float* gate, int count, float* out);
  void (*multiply)(const float* a, const float* b, int count, float* out);
  void (*axpy)(float* total, const float* x, float factor, int count);
  // out = silu(sum over taps of inputs[tap] * weights[tap * stride])
  void (*convolve)(const float* const* inputs, const float* weights, size_t stride, int taps,
                   int count, float* out);
  void (*delta_scan)(const DeltaScan&);
  void (*repack_iq3_s)(const uint8_t* from, const int8_t* codebook, size_t blocks, uint8_t* to);
  // Reads every byte as fast as this set can. The result only keeps the reads alive.
  uint32_t (*stream_read)(const uint8_t* data, size_t bytes);
  // Multiplies and adds in registers, as fast as this set can. Returns the number of multiplies.
  double (*peak_fma)(int rounds);
};

}  // namespace pintpot
