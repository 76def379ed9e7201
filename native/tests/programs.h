// Small programs on several threads, for self_test.cpp.
#pragma once

#include <functional>

#include "ops/host_experts.h"
#include "ops/recorder.h"
#include "tests/random_weights.h"

namespace pintpot {

constexpr int kVocabulary = 50, kThreads = 3;

using Layer = std::function<const Value&(Recorder&, RandomWeights&, const Value& x)>;

inline const Value& embedded(Recorder& program, RandomWeights& weights) {
  return program.norm(program.embed(weights.stored(kVocabulary, kHidden)), weights.norm(kHidden));
}

inline std::vector<int32_t> tokens_from(int start, int count) {
  std::vector<int32_t> tokens(count);
  for (int i = 0; i < count; ++i) tokens[i] = (start + i) * 7 % kVocabulary;
  return tokens;
}

// Embeds, applies the layer, and returns its rows over long and short spans.
inline Floats run_layer(const Kernels& kernels, const char* type, const Layer& layer,
                        bool corrupt = false) {
  RandomWeights weights(kernels, type, corrupt);
  Recorder program(kernels, {4, 1, 128, 1, 128, kThreads});
  program.finish(program.outputs(layer(program, weights, embedded(program, weights))));
  program.start();

  const int32_t pages[] = {2, 0, 3};
  Floats results;
  int start = 0;
  for (int count : {1, 101, 21, 7, 2, 1}) {
    const auto tokens = tokens_from(start, count);
    program.run({{tokens, pages, {}, {}, start, 0, count}}, {{0, program.size()}}, true);
    results.insert(results.end(), program.result().row(0), program.result().row(count));
    start += count;
  }
  return results;
}

inline const Value& projection(Recorder& program, RandomWeights& weights, const Value& x) {
  Weight weight = weights.stored(29, kHidden);
  weights.track_importance(weight);
  return *program.project(x, {weight})[0];
}

inline const Value& experts(Recorder& program, RandomWeights& weights, const Value& x) {
  const Value& total = program.norm(x, weights.norm(kHidden));
  const Weight router = weights.exact(3, kHidden), gate = weights.exact(1, kHidden);
  FeedForward routed = weights.block(3), shared = weights.block(1);
  weights.track_importance(routed.down);
  program.add_experts(total, x, router, 2, routed, std::pair(gate, shared));
  program.add_experts(total, x, router, 2, routed, std::nullopt);
  return total;
}

// Values of these widths, by way of a narrow one that keeps the products small.
inline std::vector<const Value*> fan_out(Recorder& program, RandomWeights& weights, const Value& x,
                                         const std::vector<int>& widths) {
  const Value& narrow = *program.project(x, {weights.exact(16, x.width)})[0];
  std::vector<Weight> matrices;
  for (int width : widths) matrices.push_back(weights.exact(width, narrow.width));
  return program.project(narrow, matrices);
}

// Heads of 64, with three gated query heads for each KV head.
inline Attention heads(const Recorder& program, RandomWeights& weights, int kv_heads,
                       const char* key_codec, const char* value_codec) {
  return {3 * kv_heads,
          kv_heads,
          64,
          {{1, 0.1f, 0.01f}, {0, 1, 2}, false},
          weights.norm(64),
          weights.norm(64),
          true,
          &find_codec(program.kernels(), key_codec),
          &find_codec(program.kernels(), value_codec)};
}

inline const Value& attend(Recorder& program, RandomWeights& weights, const Value& x,
                           const Attention& layer) {
  const int width = layer.kv_heads * layer.head_size;
  const auto qkv = fan_out(program, weights, x, {6 * width, width, width});
  return program.attend(*qkv[0], *qkv[1], *qkv[2], layer);
}

inline Layer attention(const char* key_codec, const char* value_codec) {
  return [=](Recorder& program, RandomWeights& weights, const Value& x) -> const Value& {
    return attend(program, weights, x, heads(program, weights, 2, key_codec, value_codec));
  };
}

// Every variation that Gemma 4 and gpt-oss need. The longest span wraps the ring around.
inline const Value& variations(Recorder& program, RandomWeights& weights, const Value& x) {
  Attention layer = heads(program, weights, 2, "f16", "q8_0");
  layer.window = 20;
  layer.value_norm = weights.norm(64);
  layer.sinks = weights.floats(layer.heads, 0, 1);
  const Value& mixed = attend(program, weights, x, layer);
  const Value& total = program.zeros(x);
  Weight output = weights.exact(kHidden, mixed.width);
  weights.add_bias(output);
  program.add_norm(total, *program.project(mixed, {output})[0], weights.norm(kHidden), 0.5f);
  FeedForward routed = weights.block(3);
  routed.glu = {1.7f, 0.1f, 2, 1};
  for (Weight* each : {&routed.gate, &routed.up, &routed.down}) weights.add_bias(*each);
  program.add_experts(total, x, weights.exact(3, kHidden), 2, routed, std::nullopt,
                      &program.norm(x, weights.norm(kHidden)), weights.floats(3, 1, 0.1f));
  program.soft_cap(total, 30);
  return total;
}

inline const Value& delta_net(Recorder& program, RandomWeights& weights, const Value& x) {
  const auto in = fan_out(program, weights, x, {256, 128, 2, 2});
  const DeltaNet layer = {
      1, 64, {0, 0}, weights.floats(4 * 256, 0, 0.5f), {-0.1f, -0.5f}, {-1, 0}, weights.norm(64)};
  return program.delta_net(*in[0], *in[1], *in[2], *in[3], layer);
}

// The best few logits of a head whose rows make no whole number of tiles, and of the tokens
// adjusted.
inline Floats run_top_logits(const Kernels& kernels) {
  constexpr int kRows = 4500, kTokens = 7, kBest = 3;
  RandomWeights weights(kernels, "F32");
  Recorder program(kernels, {1, 0, kTokens, 1, kTokens, kThreads});
  const Weight head = weights.exact(kRows, 96);
  const Value& x = program.outputs(program.embed(head));
  const Value& logits = *program.project(x, {head})[0];
  const size_t projected = program.size();
  program.top_logits(x, head, logits);
  program.finish(logits);
  program.start();
  program.copy_head();

  const int32_t pages[] = {0}, adjusted[] = {kRows - 1, 7};
  const auto tokens = tokens_from(0, kTokens);
  program.run({{tokens, pages, {}, {}, 0, 0, kTokens, false, kBest, adjusted}},
              {{0, projected - 1}, {projected, program.size()}}, true);
  Floats results;
  for (int row = 0; row < kTokens; ++row) {
    float* const own = logits.row(row);
    for (int token : adjusted) results.push_back(own[token]);
    std::partial_sort(own, own + kBest, own + kRows, std::greater());
    results.insert(results.end(), own, own + kBest);
  }
  return results;
}

// A short span and a long one at the end of the longest context, whose pages are two over and over.
inline Floats run_deep(const Kernels& kernels) {
  constexpr int kLongest = 1'010'000;
  RandomWeights weights(kernels, "F32");
  Recorder program(kernels, {3, 0, 2 * kPageTokens, 1, 1, kThreads});
  const Value& x = embedded(program, weights);
  program.finish(
      program.outputs(attend(program, weights, x, heads(program, weights, 1, "q8_0", "f16"))));
  program.start();

  std::vector<int32_t> pages(divide_up(kLongest, kPageTokens), 2);
  for (size_t i = 0; i + 1 < pages.size(); ++i) pages[i] = i % 2;
  const auto first = tokens_from(0, 2 * kPageTokens), last = tokens_from(1, 1);
  program.run({{first, pages, {}, {}, 0, 0, 0}}, {{0, program.size()}}, true);
  Floats results;
  for (bool as_long : {false, true}) {
    program.run({{last, pages, {}, {}, kLongest - 1, 0, 1, as_long}}, {{0, program.size()}}, true);
    results.insert(results.end(), program.result().row(0), program.result().row(1));
  }
  return results;
}

// A long and a short span fill an MTP layer's pages. Each is rewound and moved, and drafts a token.
inline Floats run_drafting(const Kernels& kernels) {
  RandomWeights weights(kernels, "F32");
  Recorder program(kernels, {3, 3, 75, 2, 6, kThreads});
  Attention layer = heads(program, weights, 1, "f16", "f16");
  layer.skips_first = true;
  const Norm norm = weights.norm(kHidden);
  const Value& x = embedded(program, weights);
  program.scatter_outputs(x, program.norm(program.outputs(x), norm));
  const Value& both = program.concat_norms(x, norm, program.previous_hidden(x, norm), norm);
  const auto kv = fan_out(program, weights, both, {64, 64});
  program.store(*kv[0], *kv[1], layer);
  const size_t step_end = program.size();
  const Value& previous = program.new_input(kHidden);
  const Footprint footprint =
      program.finish(program.outputs(attend(program, weights, previous, layer)));
  program.start();

  const int32_t two_pages[] = {2, 0}, one_page[] = {1};
  const auto many = tokens_from(0, 70), few = tokens_from(3, 5), one = tokens_from(1, 1);
  program.run({{many, two_pages, {}, {}, 0, 0, 1}, {few, one_page, {}, {}, 0, 1, 5}},
              {{0, step_end}}, true);
  program.rewind(0, kShortSpan);
  program.rewind(1, 2);
  std::vector<uint8_t> saved(footprint.slot_bytes + 1);
  program.export_slot(0, saved);
  program.copy_slot(1, 0);
  program.import_slot(2, saved);
  std::ranges::copy(program.last_hidden(2), previous.row(0));
  std::ranges::copy(program.last_hidden(0), previous.row(1));
  program.run({{one, two_pages, {}, {}, 62, 2, 1}, {one, one_page, {}, {}, 3, 0, 1}},
              {{step_end, program.size()}}, false);
  return {program.result().row(0), program.result().row(2)};
}

// A thread plays the GPU, with nothing but the flags between it and the pool. Some ids are bad.
inline Floats run_host_experts(const Kernels& kernels) {
  constexpr int kLayers = 4, kRows = 40, kUsed = 2, kExperts = 5,
                kWords = StagingBuffers::kFlagWords;
  const int rows[kLayers] = {1, kRows, 8, 9};
  RandomWeights weights(kernels, "Q8_0");
  std::vector<uint32_t> flags(kLayers * 2 * kWords);
  std::vector<int32_t> choices(kLayers * kRows * kUsed), places(kLayers * kExperts, -1);
  Floats inputs(kRows * kHidden), shares(kRows * kUsed), results(inputs.size()), answers;
  places[kExperts + 1] = 0;
  HostExperts experts(kernels, kRows, kUsed, kThreads);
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

}  // namespace pintpot
