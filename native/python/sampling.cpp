// The engine's passes over a vocabulary or a whole context. They take microseconds, so they keep
// the GIL: another thread could hold it for far longer.
#include <nanobind/stl/pair.h>

#include <algorithm>
#include <cmath>

#include "python/arrays.h"
#include "sampling/penalty_window.h"
#include "sampling/row_sampler.h"

namespace pintpot {
namespace {

class NativeSampler {
 public:
  NativeSampler(const std::string& instruction_set, int vocab_size, nb::handle sampling,
                size_t window, const Array<int32_t>& biased, const Array<float>& bias,
                const Array<int32_t>& banned)
      : kernels_(*find_kernels(instruction_set).logits),
        vocab_size_(vocab_size),
        params_{number(sampling, "temperature"), nb::cast<int>(sampling.attr("top_k")),
                number(sampling, "top_p"), number(sampling, "min_p")},
        window_(vocab_size, window,
                {float(number(sampling, "repeat_penalty")),
                 float(number(sampling, "frequency_penalty")),
                 float(number(sampling, "presence_penalty"))}),
        biased_(checked(biased)),
        banned_(checked(banned)),
        bias_(bias.data(), bias.data() + bias.size()) {
    require(bias_.size() == biased_.size(), "each biased token needs one bias");
    require(params_.temperature >= 0 && params_.top_p >= 0 && params_.min_p <= 1,
            "a filter is out of range");
  }

  void add(int token) { window_.add(checked(token)); }
  void add_all(const Array<int32_t>& tokens) {
    for (int token : view(tokens)) add(token);
  }

  void adjust(const Buffer<float>& row) {
    const std::span<float> logits = whole(row);
    for (size_t i = 0; i < bias_.size(); ++i) logits[biased_[i]] += bias_[i];
    window_.apply(kernels_, logits);
    for (int token : banned_) logits[token] = -INFINITY;
  }

  int adjusted(const Buffer<int32_t>& out) const {
    if (biased_.size() + banned_.size() + window_.tokens().size() > out.size()) return -1;
    int32_t* end = std::ranges::copy(biased_, out.data()).out;
    end = std::ranges::copy(banned_, end).out;
    return std::ranges::copy(window_.tokens(), end).out - out.data();
  }

  std::pair<int, float> pick(const Array<float>& row, double uniform) const {
    const RowSampler sampler(kernels_, whole(row));
    return {std::isfinite(sampler.peak()) ? sampler.sample(params_, uniform) : -1, sampler.peak()};
  }

  std::pair<std::vector<int>, double> rank(const Array<float>& row, int count) const {
    const RowSampler sampler(kernels_, whole(row));
    if (!std::isfinite(sampler.peak())) return {{}, sampler.peak()};
    std::vector<int> ids;
    for (const Candidate& token : sampler.top_k(count)) ids.push_back(token.id);
    return {ids, sampler.logsumexp()};
  }

 private:
  static double number(nb::handle owner, const char* name) {
    return nb::cast<double>(owner.attr(name));
  }

  int checked(int token) const {
    require(token >= 0 && token < vocab_size_, "a token is out of range");
    return token;
  }

  std::vector<int> checked(const Array<int32_t>& tokens) const {
    std::vector<int> ids;
    for (int token : view(tokens)) ids.push_back(checked(token));
    return ids;
  }

  template <class T>
  std::span<T> whole(const Buffer<T>& row) const {
    require(row.size() == size_t(vocab_size_), "the logits are not one for each token");
    return view(row);
  }

  const LogitKernels& kernels_;
  int vocab_size_;
  SamplingParams params_;
  PenaltyWindow window_;
  std::vector<int> biased_, banned_;
  std::vector<float> bias_;
};

// A text that repeats its last pair more often than this is searched no further back.
constexpr int kMaxPairs = 2048;

std::pair<int, int> find_repeat(const Array<int32_t>& history, int near, int enough) {
  static const LogitKernels& kernels = *usable_kernels().front()->logits;
  const int32_t* tokens = history.data();
  const int size = history.size();
  auto length_at = [&](int end) {
    int length = 0;
    const int most = std::min(end, enough);
    while (length < most && tokens[end - 1 - length] == tokens[size - 1 - length]) ++length;
    return length;
  };
  if (size < 3) return {0, 0};
  near = std::clamp(near, 1, size - 1);
  int best = near, longest = length_at(near);
  int last = size - 1;
  for (int pairs = 0; longest < enough && pairs < kMaxPairs; ++pairs) {
    last = kernels.last_pair(tokens, last, tokens[size - 2], tokens[size - 1]);
    if (!last) break;
    const int end = last + 1, length = length_at(end);
    if (length > longest || (length == longest && std::abs(end - near) < std::abs(best - near))) {
      best = end;
      longest = length;
    }
  }
  return {best, longest};
}

}  // namespace

void bind_sampling(nb::module_& module) {
  nb::class_<NativeSampler>(module, "NativeSampler")
      .def(nb::init<const std::string&, int, nb::handle, size_t, const Array<int32_t>&,
                    const Array<float>&, const Array<int32_t>&>())
      .def("add", &NativeSampler::add)
      .def("add_all", &NativeSampler::add_all)
      .def("adjust", &NativeSampler::adjust, nb::arg().noconvert())
      .def("adjusted", &NativeSampler::adjusted, nb::arg().noconvert())
      .def("pick", &NativeSampler::pick)
      .def("rank", &NativeSampler::rank);
  module.def("find_repeat", find_repeat);
}

}  // namespace pintpot
