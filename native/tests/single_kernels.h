// Kernels called on their own, for self_test.cpp. A program keeps all its buffers in one arena,
// where a sanitizer sees no overrun. Here each is an allocation of exactly the promised size.
#pragma once

#include <new>

#include "kernels/quantize/table.h"
#include "sampling/penalty_window.h"
#include "sampling/row_sampler.h"
#include "tests/random_weights.h"

namespace pintpot {

// Aligned as an arena's regions are, and full of NaN.
class ExactBuffer {
 public:
  explicit ExactBuffer(size_t bytes)
      : data(static_cast<uint8_t*>(operator new(bytes, std::align_val_t(64)))) {
    std::fill_n(data, bytes, 255);
  }
  ExactBuffer(const ExactBuffer&) = delete;
  ~ExactBuffer() { operator delete(data, std::align_val_t(64)); }

  uint8_t* const data;
};

// The rows are whole panels, whole tiles and one more. Some tokens have a value that is too large
// for Winograd's sums, and that gives its group a residual.
inline Floats run_matmul(const Kernels& kernels, const char* type, int columns, Path path,
                         int tokens, bool corrupt = false) {
  constexpr int kRows = 77;
  RandomWeights random(kernels, type, corrupt);
  const Weight weight = random.stored(kRows, columns);
  InputFormats formats;
  formats.add_reader(weight);
  const ExactBuffer scratch(matmul_scratch_bytes(columns));
  std::deque<Floats> inputs, outputs;
  std::deque<ExactBuffer> rounded;
  std::vector<Operand> operands;
  for (int token = 0; token < tokens; ++token) {
    Floats& input = inputs.emplace_back(random.floats(columns, 0, 1));
    if (token % 7 == 4) input[0] = std::sqrt(columns);
    const Activations x = {input.data(), rounded.emplace_back(formats.row_bytes()).data};
    formats.convert(kernels, path, x, scratch.data);
    operands.push_back({formats.input(weight, path, x), outputs.emplace_back(kRows, 1.f).data()});
  }
  weight.type().multiply[path](
      {weight.matrix(), 0, kRows, operands.data(), tokens, true, scratch.data});
  Floats results;
  for (const Floats& output : outputs) results.insert(results.end(), output.begin(), output.end());
  return results;
}

// Some query rows over one partly filled page. With `corrupt`, it holds random bytes.
inline Floats run_page(const Kernels& kernels, const char* codec_name, int size, Path path,
                       bool corrupt = false) {
  constexpr int kTokens = 59, kRows = 9;
  const AttentionKernels& attention = *kernels.attention;
  const CodecKernels& codec = find_codec(kernels, codec_name);
  RandomWeights random(kernels, "F32");
  const size_t bytes = codec.block_bytes(size);
  const ExactBuffer keys(bytes), values(bytes), scratch(block_scratch_bytes(size, kRows));
  for (int token = 0; token < kTokens; ++token) {
    Floats key = random.floats(size, 0, 1), value = random.floats(size, 0, 1);
    attention.rotate(value.data(), size);
    codec.store_key(keys.data, size, token, key.data());
    codec.store_value(values.data, size, token, value.data());
  }
  if (corrupt) random.scramble(keys.data, bytes), random.scramble(values.data, bytes);
  Floats queries = random.floats(kRows * size, 0, 1 / std::sqrt(size)), sums(queries.size());
  Floats scores(kRows * kPageTokens), rescales(kRows);
  std::vector<SoftmaxState> softmaxes(kRows);
  for (int row = 0; row < kRows; ++row) codec.pack_query(&queries[row * size], size, path);
  codec.score({keys.data, size, kTokens, kRows, values.data, bytes, scratch.data, path},
              queries.data(), scores.data());
  attention.online_softmax(scores.data(), kRows, kTokens, softmaxes.data(), rescales.data());
  codec.sum_values({values.data, size, kTokens, kRows, keys.data, bytes, scratch.data, path},
                   scores.data(), rescales.data(), sums.data());
  for (int row = 0; row < kRows; ++row) attention.unrotate(&sums[row * size], size);
  return sums;
}

inline Floats run_repacking(const Kernels& kernels) {
  constexpr int kBlocks = 3;
  RandomWeights random(kernels, "IQ3_S", true);
  const Matrix matrix = random.stored(kBlocks, 256).matrix();
  std::vector<uint8_t> bytes(kBlocks * find_weight_type(kernels, "IQ3_S_NIBBLES").block_bytes);
  kernels.repack_iq3_s(matrix.data, matrix.codebook, kBlocks, bytes.data());
  return {bytes.begin(), bytes.end()};
}

// Every quantizer's bytes, for rows that fill no whole number of vectors.
inline Floats run_quantizers(const Kernels& kernels) {
  constexpr int kRows = 19, kColumns = 256;
  RandomWeights random(kernels, "F32");
  Floats weights = random.floats(kRows * kColumns, 0, 0.05f), results;
  std::fill_n(weights.begin(), kColumns, 0.f);
  const Floats importance = random.floats(kColumns, 1, 0.1f);
  for (const Quantizer& quantizer : *kernels.quantizers) {
    std::vector<uint8_t> bytes(weights.size() / quantizer.block_weights * quantizer.block_bytes);
    require(quantizer.quantize(weights.data(), kRows, kColumns, importance.data(), bytes.data()),
            "a quantizer refused ordinary weights");
    results.insert(results.end(), bytes.begin(), bytes.end());
  }
  return results;
}

// Each token's rank and draws, as its window grows past the size that is penalised one by one.
inline Floats run_sampling(const Kernels& kernels) {
  constexpr int kTokens = 1003, kSteps = 150;
  const SamplingParams params[] = {
      {1e-60, 0, 1, 0}, {1, 0, 1, 0}, {2, 0, 0.5, 0.01}, {0.7, 20, 0.9, 0}};
  const LogitKernels& passes = *kernels.logits;
  RandomWeights random(kernels, "F32");
  PenaltyWindow window(kTokens, 64, {1.3f, 0.1f, 0.2f});
  Floats results;
  std::vector<int32_t> history;
  for (int step = 0; step < kSteps; ++step) {
    Floats logits = random.floats(kTokens, 0, 3);
    std::fill_n(logits.begin() + 200, 400, -INFINITY);
    window.apply(passes, logits);
    const RowSampler sampler(passes, logits);
    const int token = sampler.sample(params[step % 4], double(step) / kSteps);
    window.add(token);
    history.push_back(token % 11);
    history.shrink_to_fit();
    const int repeat = passes.last_pair(history.data(), step + 1, step % 11, 3);
    results.insert(results.end(), {float(token), float(sampler.top_k(3).back().id), float(repeat)});
  }
  return results;
}

}  // namespace pintpot
