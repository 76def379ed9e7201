// Compares the best instruction set's kernels with the portable ones, which the Python tests hold
// to numpy. It needs no Python, so it can run under an emulator or a sanitizer. It also feeds every
// weight type random bytes, in buffers of the exact size.
#include <cmath>
#include <cstdio>
#include <functional>
#include <random>

#include "kernels/codec_table.h"
#include "ops/host_experts.h"
#include "ops/recorder.h"
#include "runtime/dispatch.h"
#include "tests/tower_block.h"

using namespace pintpot;

namespace {

using Floats = std::vector<float>;
constexpr int kVocabulary = 50, kHidden = 256;
constexpr float kFp8Scale = 1e-3f;

// The same seed makes the same model for each instruction set.
class RandomWeights {
 public:
  // With `wild`, the bytes are left as they fall, NaN and infinite scales included.
  RandomWeights(const Kernels& kernels, const char* type, bool wild)
      : kernels_(kernels), type_(type), wild_(wild) {}

  Floats floats(size_t count, float mean, float deviation) {
    Floats values(count);
    for (float& value : values) value = std::normal_distribution(mean, deviation)(random_);
    return values;
  }

  Norm norm(int width) { return {floats(width, 1, 0.1f), 1e-6f}; }

  // Of the type under test.
  Weight stored(int rows, int columns, int count = 1) {
    const WeightKernels& type = find_weight_type(kernels_, type_);
    const size_t row_bytes = columns / type.block_weights * type.block_bytes;
    auto& book = buffers_.emplace_back(type.codebook_bytes);
    for (uint8_t& entry : book)
      entry = type_.starts_with("IQ1") ? random_() % 3 - 1 : random_() % 64;
    const std::span codebook(reinterpret_cast<const int8_t*>(book.data()), book.size());
    auto& data = buffers_.emplace_back(size_t(count) * rows * row_bytes);
    for (size_t at = 0; at < data.size(); at += type.block_bytes) {
      do {
        for (int i = 0; i < type.block_bytes; ++i) data[at + i] = random_();
      } while (!wild_ && !is_moderate(&data[at], codebook.data()));
    }
    Weight weight(type, data.data(), count, rows * row_bytes, rows, row_bytes, codebook);
    if (type.scales_blocks) {
      const size_t blocks = size_t(count) * divide_up(rows, 8) * divide_up(columns, 96);
      weight.set_scales(floats(blocks, kFp8Scale, kFp8Scale / 4), 8, 96);
    }
    return weight;
  }

  FeedForward block(int count) {
    return {stored(256, kHidden, count), stored(256, kHidden, count), stored(kHidden, 256, count)};
  }

  Weight exact(int rows, int columns) {
    const Floats values = floats(size_t(rows) * columns, 0, 1 / std::sqrt(columns));
    const auto* bytes = reinterpret_cast<const uint8_t*>(values.data());
    const auto& data = buffers_.emplace_back(bytes, bytes + 4 * values.size());
    return Weight(find_weight_type(kernels_, "F32"), data.data(), 1, 0, rows, 4 * columns, {});
  }

 private:
  bool is_moderate(const uint8_t* block, const int8_t* codebook) const {
    const WeightKernels& type = find_weight_type(find_kernels("portable"), type_);
    Floats values(type.block_weights);
    const BlockScales scales = {&kFp8Scale, 1, type.block_weights, 1};
    type.decode_row({block, 0, 1, type.block_weights, codebook, 1, scales}, 0, values.data());
    float squares = 0;
    for (float value : values) squares += value * value / values.size();
    return squares > 1e-3f && squares < 1;
  }

  const Kernels& kernels_;
  const std::string type_;
  const bool wild_;
  std::mt19937 random_{1};
  std::deque<std::vector<uint8_t>> buffers_;
};

using Layer = std::function<const Value&(Recorder&, RandomWeights&, const Value& x)>;

// Embeds, applies the layer, and returns its rows over long and short spans.
Floats run(const Kernels& kernels, const char* type, const Layer& layer, bool wild = false) {
  RandomWeights weights(kernels, type, wild);
  Recorder program(kernels, {4, 1, 128, 1, 128, 3});
  const Value& x =
      program.norm(program.embed(weights.stored(kVocabulary, kHidden)), weights.norm(kHidden));
  program.finish(program.outputs(layer(program, weights, x)));
  program.start();

  const int32_t pages[] = {2, 0, 3};
  Floats results;
  int start = 0;
  for (int count : {1, 101, 21, 7, 2, 1}) {
    std::vector<int32_t> tokens(count);
    for (int i = 0; i < count; ++i) tokens[i] = (start + i) * 7 % kVocabulary;
    program.run({{tokens, pages, {}, {}, start, 0, count}}, {{0, program.size()}}, true);
    results.insert(results.end(), program.result().row(0), program.result().row(count));
    start += count;
  }
  return results;
}

const Value& projection(Recorder& program, RandomWeights& weights, const Value& x) {
  return *program.project(x, {weights.stored(29, kHidden)})[0];
}

const Value& experts(Recorder& program, RandomWeights& weights, const Value& x) {
  const Value& total = program.norm(x, weights.norm(kHidden));
  const Weight router = weights.exact(3, kHidden), gate = weights.exact(1, kHidden);
  const FeedForward routed = weights.block(3), shared = weights.block(1);
  program.add_experts(total, x, router, 2, routed, gate, shared);
  return total;
}

Layer attention(const char* codec_name) {
  return [=](Recorder& program, RandomWeights& weights, const Value& x) -> const Value& {
    const CodecKernels* codec = &find_codec(program.kernels(), codec_name);
    const auto qkv = program.project(x, {weights.exact(6 * 128, kHidden),
                                         weights.exact(128, kHidden), weights.exact(128, kHidden)});
    const Rope rope = {{1, 0.1f, 0.01f}, {0, 1, 2}, false};
    return program.attend(*qkv[0], *qkv[1], *qkv[2],
                          {6, 2, 64, rope, weights.norm(64), weights.norm(64), true, codec, codec});
  };
}

const Value& delta_net(Recorder& program, RandomWeights& weights, const Value& x) {
  const auto in = program.project(x, {weights.exact(256, kHidden), weights.exact(128, kHidden),
                                      weights.exact(2, kHidden), weights.exact(2, kHidden)});
  const DeltaNet layer = {
      1, 64, {0, 0}, weights.floats(4 * 256, 0, 0.5f), {-0.1f, -0.5f}, {-1, 0}, weights.norm(64)};
  return program.delta_net(*in[0], *in[1], *in[2], *in[3], layer);
}

// A thread plays the GPU, with nothing but the flags between it and the pool. Some ids are bad.
Floats host_experts(const Kernels& kernels) {
  constexpr int kLayers = 4, kRows = 40, kUsed = 2, kExperts = 5, kWords = Mailbox::kFlagWords;
  const int rows[kLayers] = {1, kRows, 8, 9};
  RandomWeights weights(kernels, "Q8_0", false);
  std::vector<uint32_t> flags(kLayers * 2 * kWords);
  std::vector<int32_t> choices(kLayers * kRows * kUsed), places(kLayers * kExperts, -1);
  Floats inputs(kRows * kHidden), shares(kRows * kUsed), results(inputs.size()), answers;
  places[kExperts + 1] = 0;
  HostExperts experts(kernels, kRows, kUsed, 3);
  for (int layer = 0; layer < kLayers; ++layer) experts.add_layer(weights.block(kExperts));
  experts.start({flags, inputs, choices, shares, places, results});

  std::thread gpu([&] {
    for (int layer = 0; layer < kLayers; ++layer) {
      std::ranges::copy(weights.floats(inputs.size(), 0, 1), inputs.begin());
      std::ranges::copy(weights.floats(shares.size(), 0.5f, 0.1f), shares.begin());
      for (int i = 0; i < kRows * kUsed; ++i) choices[layer * kRows * kUsed + i] = i % 9 - 1;
      uint32_t* request = &flags[layer * 2 * kWords];
      __atomic_store_n(request, 1, __ATOMIC_RELEASE);
      while (!__atomic_load_n(request + kWords, __ATOMIC_ACQUIRE)) std::this_thread::yield();
      answers.insert(answers.end(), results.begin(), results.begin() + rows[layer] * kHidden);
    }
  });
  for (int done = 0; done < kLayers;) done += experts.serve(done, std::span(rows).subspan(done), 1);
  gpu.join();
  return answers;
}

double relative_error(const Floats& found, const Floats& expected) {
  double errors = 0, squares = 0;
  for (size_t i = 0; i < found.size(); ++i) {
    errors += std::pow(found[i] - expected[i], 2);
    squares += std::pow(expected[i], 2);
  }
  return std::sqrt(errors / squares);
}

}  // namespace

int main() {
  const Kernels &best = *usable_kernels().front(), &portable = find_kernels("portable");
  int failures = 0;
  auto report = [&](const char* what, const char* type, double error, double tolerance) {
    failures += !(error < tolerance);
    std::printf("%s %s %s: %.1e %s\n", best.name, what, type, error,
                error < tolerance ? "ok" : "WRONG");
  };
  auto compare = [&](const char* what, const char* type, const Layer& layer, double tolerance) {
    const double error = relative_error(run(best, type, layer), run(portable, type, layer));
    report(what, type, error, tolerance);
  };
  // Rounding a token to int8 costs 0.6% in each product, and only one side may do it.
  constexpr double kInt8 = 0.01, kFloat = 1e-5, kCache = 1e-3;
  for (int i = 0; i < best.weight_type_count; ++i) {
    const WeightKernels& type = best.weight_types[i];
    compare("projection", type.name, projection, type.is_float() ? kFloat : kInt8);
    run(best, type.name, projection, true);
  }
  for (const char* type : {"Q8_0", "TQ4_1S", "FP8"}) compare("experts", type, experts, 2 * kInt8);
  report("host experts", "Q8_0", relative_error(host_experts(best), host_experts(portable)),
         2 * kInt8);
  for (int i = 0; i < best.attention->codec_count; ++i) {
    const char* codec = best.attention->codecs[i].name;
    compare((std::string(codec) + " attention").c_str(), "F32", attention(codec), kCache);
    run(best, "Q8_0", attention(codec), true);
  }
  compare("delta_net", "F32", delta_net, kFloat);
  // x86 rounds to int16.
  report("tower", "F32", relative_error(run_tower_block(best), run_tower_block(portable)), 2e-3);
  for (const Layer& layer : {Layer(experts), Layer(delta_net)}) run(best, "Q8_0", layer, true);
  return failures != 0;
}
