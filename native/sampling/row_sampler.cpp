#include "sampling/row_sampler.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>

namespace pintpot {
namespace {

constexpr int kBlock = 256;
constexpr int kParts = 8;  // of the row, read in turn: see kStreams in kernels/common.h
constexpr float kLowest = std::numeric_limits<float>::lowest();
constexpr int kPastAll = std::numeric_limits<int>::max();
// A million tokens this far below the best, in nats, weigh less than float's rounding of it.
constexpr double kNegligible = 32;

// The first whose running total passes this share of the whole. It never has the weight 0.
int locate(const std::vector<double>& totals, double share) {
  const double target = std::min(share * totals.back(), std::nextafter(totals.back(), 0));
  return std::ranges::upper_bound(totals, target) - totals.begin();
}

float weight(float below_best, float temperature) { return std::exp(below_best / temperature); }

// SplitMix64.
double next_uniform(uint64_t& state) {
  uint64_t bits = state += 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return double((bits ^ bits >> 31) >> 11) * 0x1p-53;
}

}  // namespace

RowSampler::RowSampler(const LogitKernels& kernels, std::span<const float> logits)
    : kernels_(kernels),
      logits_(logits),
      highest_((logits.size() + kBlock - 1) / kBlock),
      peak_(-INFINITY) {
  const size_t part = (highest_.size() + kParts - 1) / kParts;
  for (size_t first = 0; first < part; ++first) {
    for (size_t i = first; i < highest_.size(); i += part) {
      highest_[i] = kernels.max_logit(block(i).data(), block(i).size());
      if (highest_[i] > peak_ || std::isnan(highest_[i])) peak_ = highest_[i];
    }
  }
}

std::span<const float> RowSampler::block(int index) const {
  const auto rest = logits_.subspan(size_t(index) * kBlock);
  return rest.first(std::min<size_t>(rest.size(), kBlock));
}

int RowSampler::argmax() const {
  const int index = std::ranges::find(highest_, peak_) - highest_.begin();
  return index * kBlock + (std::ranges::find(block(index), peak_) - block(index).begin());
}

std::vector<Candidate> RowSampler::top_k(int count) const {
  const size_t wanted = std::min<size_t>(count, logits_.size());
  std::vector<Candidate> found;
  if (!wanted) return found;
  float floor = kLowest;
  if (wanted <= highest_.size()) {  // that many different logits reach this, so the best do
    std::vector<float> highest = highest_;
    std::ranges::nth_element(highest, highest.begin() + wanted - 1, std::greater());
    floor = std::max(floor, highest[wanted - 1]);
  }
  auto trim = [&] {
    if (found.size() <= wanted) return;
    std::nth_element(found.begin(), found.begin() + wanted - 1, found.end());
    found.resize(wanted);
    floor = std::nextafter(found.back().logit, INFINITY);  // an equal one would have a higher id
  };
  for (int index = 0; index < int(highest_.size()); ++index) {
    if (highest_[index] < floor) continue;
    int id = index * kBlock;
    for (float logit : block(index)) {
      if (logit >= floor) [[unlikely]] {
        found.push_back({logit, id});
      }
      ++id;
    }
    if (found.size() > 2 * wanted) trim();
  }
  trim();
  std::sort(found.begin(), found.end());
  return found;
}

RowSampler::Sums RowSampler::sum_exp(Candidate cut) const {
  Sums sums;
  auto add = [&](std::span<const float> part, float floor) {
    if (part.empty()) return;
    const ExpSums part_sums = kernels_.sum_exp(part.data(), part.size(), peak_, floor);
    sums.all += part_sums.all;
    sums.before += part_sums.above_floor;
  };
  // A logit that equals the cut's comes before it only if its id does.
  const float above = std::nextafter(cut.logit, INFINITY);
  for (int index = 0; index < int(highest_.size()); ++index) {
    if (peak_ - highest_[index] > kNegligible) continue;
    const auto logits = block(index);
    const int lower_ids = std::clamp<int>(cut.id - index * kBlock, 0, logits.size());
    add(logits.first(lower_ids), cut.logit);
    add(logits.subspan(lower_ids), above);
  }
  return sums;
}

double RowSampler::logsumexp() const { return peak_ + std::log(sum_exp({kLowest, kPastAll}).all); }

// By rejection, with no pass over the logits: a block is drawn as if all in it were its highest.
// That takes about kBlock tries at worst.
int RowSampler::sample_before(Candidate cut, double temperature, uint64_t& random) const {
  std::vector<double> totals(highest_.size());
  double total = 0;
  for (int index = 0; index < int(totals.size()); ++index) {
    const float highest = highest_[index];
    if (Candidate{highest, index * kBlock} < cut) total += weight(highest - peak_, temperature);
    totals[index] = total;
  }
  while (true) {
    const int index = locate(totals, next_uniform(random));
    const int id = index * kBlock + int(next_uniform(random) * kBlock);
    if (id >= int(logits_.size()) || !(Candidate{logits_[id], id} < cut)) continue;
    if (next_uniform(random) < weight(logits_[id] - highest_[index], temperature)) return id;
  }
}

int RowSampler::sample_top_k(const SamplingParams& params, float floor, double uniform) const {
  const std::vector<Candidate> tokens = top_k(params.top_k);
  double left = 0;
  for (const Candidate& token : tokens) left += weight(token.logit - peak_, 1);
  left = params.top_p < 1 ? left * params.top_p : INFINITY;
  std::vector<double> totals;
  double total = 0;
  for (const Candidate& token : tokens) {
    if (token.logit < floor || left <= 0) break;
    totals.push_back(total += weight(token.logit - peak_, params.temperature));
    left -= weight(token.logit - peak_, 1);
  }
  return tokens[locate(totals, uniform)].id;
}

int RowSampler::sample(const SamplingParams& params, double uniform) const {
  if (float(params.temperature) == 0 || params.top_p == 0) return argmax();
  const float floor = params.min_p > 0 ? peak_ + std::log(params.min_p) : kLowest;
  if (params.top_k > 0) return sample_top_k(params, floor, uniform);
  // A draw that falls outside top-p rules out all worse tokens too, so few are needed.
  uint64_t random = uniform * 0x1p53;
  for (Candidate cut{floor, kPastAll};;) {
    const int id = sample_before(cut, params.temperature, random);
    if (params.top_p >= 1 || id == argmax()) return id;
    cut = {logits_[id], id};
    const Sums sums = sum_exp(cut);
    if (sums.before < params.top_p * sums.all) return id;
  }
}

}  // namespace pintpot
