// Compares each instruction set's kernels with the portable ones, which the Python tests hold to
// numpy. It needs no Python, so it can run under an emulator or a sanitizer. It also feeds every
// weight type and KV codec random bytes. With the argument `deep`, it attends to a million tokens.
#include <cstdio>

#include "tests/programs.h"
#include "tests/single_kernels.h"
#include "tests/vision_block.h"

namespace pintpot {
namespace {

// Rounding a token to int8 costs 0.6% in each product, and only one side may do it.
constexpr double kInt8 = 0.01, kInt16 = 2e-3, kCache = 1e-3, kFloat = 1e-5, kExact = 0;

using Run = std::function<Floats(const Kernels&)>;

int failures = 0;

double relative_error(const Floats& found, const Floats& expected) {
  double errors = 0, squares = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    const double error = found.at(i) - expected[i];
    errors += error * error;
    squares += double(expected[i]) * expected[i];
  }
  return std::sqrt(errors / squares);
}

// A build with no other set compares two runs of the portable one, whose threads take other turns.
void compare(const std::string& what, double tolerance, const Run& run) {
  std::vector<const Kernels*> sets = usable_kernels();
  const Floats expected = run(*sets.back());
  if (sets.size() > 1) sets.pop_back();
  for (const Kernels* kernels : sets) {
    const double error = relative_error(run(*kernels), expected);
    const bool right = error <= tolerance;
    failures += !right;
    std::printf("%s %s: %.1e %s\n", kernels->name, what.c_str(), error, right ? "ok" : "WRONG");
  }
}

// The results mean nothing. It must only end, and stay inside its buffers.
void expect_no_crash(const Run& run) { run(*usable_kernels().front()); }

void check_weight_type(const WeightKernels& type) {
  const std::string name = type.name;
  const double tolerance = type.is_float() ? kFloat : kInt8;
  compare(name + " projection", tolerance,
          [&](const Kernels& set) { return run_layer(set, type.name, projection); });
  // Where the type allows it, these rows end in part of a super-block.
  for (int columns : {type.block_weights, kSuperBlock + type.block_weights}) {
    auto products = [&](const Kernels& set, bool corrupt) {
      Floats all;
      for (auto [path, tokens] : {std::pair{kMatvec, 1}, {kMatvec, 2}, {kMatvec, 7}, {kGemm, 37}}) {
        const Floats some = run_matmul(set, type.name, columns, path, tokens, corrupt);
        all.insert(all.end(), some.begin(), some.end());
      }
      return all;
    };
    compare(name + " rows of " + std::to_string(columns), tolerance,
            [&](const Kernels& set) { return products(set, false); });
    expect_no_crash([&](const Kernels& set) { return products(set, true); });
  }
}

void check_matmuls() {
  const Kernels& best = *usable_kernels().front();
  for (int i = 0; i < best.weight_type_count; ++i) check_weight_type(best.weight_types[i]);
  // The widest rows that AVX2's int16 GEMM transposes, and the next.
  for (int columns : {4096, 4352}) {
    compare("GEMM of " + std::to_string(columns), kInt8,
            [&](const Kernels& set) { return run_matmul(set, "Q8_0", columns, kGemm, 67); });
  }
  compare("GEMM of two passes", kInt8,
          [&](const Kernels& set) { return run_matmul(set, "Q4_K", 1024, kGemm, 259); });
  compare("repacking", kExact, run_repacking);
}

void check_attention() {
  const AttentionKernels& table = *usable_kernels().front()->attention;
  for (const CodecKernels& codec : std::span(table.codecs, table.codec_count)) {
    for (int size : {codec.head_multiple, 256}) {
      for (Path path : {kMatvec, kGemm}) {
        compare(codec.name + (" page of " + std::to_string(size)), kCache,
                [&](const Kernels& set) { return run_page(set, codec.name, size, path); });
        expect_no_crash(
            [&](const Kernels& set) { return run_page(set, codec.name, size, path, true); });
      }
    }
  }
  for (const auto& pair : {std::pair{"f16", "q8_0"}, {"had_q5_0", "turbo3"}}) {
    const Layer layer = attention(pair.first, pair.second);
    compare(std::string(pair.first) + "/" + pair.second + " attention", kCache,
            [&](const Kernels& set) { return run_layer(set, "F32", layer); });
    expect_no_crash([&](const Kernels& set) { return run_layer(set, "Q8_0", layer, true); });
  }
}

void check_layers() {
  for (const char* type : {"Q8_0", "TQ4_1S", "FP8"}) {
    compare(std::string(type) + " experts", 2 * kInt8,
            [&](const Kernels& set) { return run_layer(set, type, experts); });
  }
  compare("host experts", 2 * kInt8, run_host_experts);
  compare("variations", kCache,
          [](const Kernels& set) { return run_layer(set, "F32", variations); });
  compare("delta_net", kFloat, [](const Kernels& set) { return run_layer(set, "F32", delta_net); });
  for (const Layer& layer : {Layer(experts), Layer(delta_net), Layer(variations)}) {
    expect_no_crash([&](const Kernels& set) { return run_layer(set, "Q8_0", layer, true); });
  }
  compare("drafting", kCache, run_drafting);
  compare("top logits", kFloat, run_top_logits);
  compare("vision", kInt16, run_vision_block);
}

}  // namespace
}  // namespace pintpot

int main(int count, char** arguments) {
  using namespace pintpot;
  check_matmuls();
  check_attention();
  check_layers();
  if (count > 1 && arguments[1] == std::string("deep")) compare("depth", kCache, run_deep);
  compare("quantizers", kExact, run_quantizers);
  compare("sampling", kExact, run_sampling);
  return failures != 0;
}
