#include "ops/delta_net.h"

#include <cmath>
#include <cstring>

namespace pintpot {
namespace {

constexpr int kMaxTaps = 16;
constexpr int kTaskRows = 16, kTaskHeads = 8;

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

int journalled(const Step& step, const Span& span) {
  return span.start ? step.journalled[span.slot] : 0;
}

}  // namespace

DeltaNetOp::DeltaNetOp(Recording& recording, const Value& qkv, const Value& gate,
                       const Value& alpha, const Value& beta, const DeltaNet& layer,
                       const Value& out)
    : qkv_(qkv),
      gate_(gate),
      alpha_(alpha),
      beta_(beta),
      out_(out),
      layer_(layer),
      value_heads_(alpha.width) {
  const int64_t size = layer.head_size, heads = value_heads_;
  require(size > 0 && size <= kMaxHeadSize && size % kGroup == 0,
          "its DeltaNet heads are not a multiple of 32 wide, up to 1024");
  for (size_t count :
       {layer.key_head_of.size(), layer.decay_rate.size(), layer.decay_bias.size()}) {
    require(count == size_t(heads), "its DeltaNet tensors disagree on the number of heads");
  }
  for (int32_t head : layer.key_head_of) {
    require(head >= 0 && head < layer.key_heads, "a value head reads no key head");
  }
  layer.norm.expect(size);
  expect_shape(qkv, (2 * int64_t(layer.key_heads) + heads) * size, false);
  for (const Value* value : {&gate, &out}) expect_shape(*value, heads * size, false);
  for (const Value* value : {&alpha, &beta}) expect_shape(*value, heads, false);
  const size_t taps = layer.convolution.size() / qkv.width;
  require(taps > 0 && taps <= kMaxTaps && taps * qkv.width == layer.convolution.size(),
          "its convolution does not have 1 to 16 taps for each channel");
  taps_ = int(taps);

  const int rows = recording.capacity.step_tokens;
  state_ = recording.slot.take<float>(heads, size * size);
  journal_ = recording.slot.take<float>(heads, kShortSpan * journal_entry_floats(size));
  conv_state_ = recording.slot.take<float>(taps_ - 1 + kShortSpan, qkv.width);
  convolved_ = recording.shared.take<float>(rows, qkv.width);
  decays_ = recording.local.take<float>(rows);
  betas_ = recording.local.take<float>(rows);
  scan_scratch_ = recording.local.take<float>(delta_scratch_floats(size, rows));
}

// The convolution's results lie head by head, so that a scan reads them in order.
float* DeltaNetOp::convolved(const Step& step, int head, int row) const {
  return convolved_.in(step.shared) +
         (size_t(head) * step.batch.tokens.count + row) * layer_.head_size;
}

// The convolution's input at this offset from the span's first token. It may be negative.
const float* DeltaNetOp::input_at(const Step& step, const Span& span, int offset) const {
  if (offset >= 0) return qkv_.row(span.first_row + offset);
  const size_t row = journalled(step, span) + taps_ - 1 + offset;
  return conv_state_.in(step.slots[span.slot]) + row * qkv_.width;
}

void DeltaNetOp::convolve(const Step& step, int index, int first_head, int end_head) const {
  const Row& row = step.batch.rows[index];
  const int size = layer_.head_size;
  const float* inputs[kMaxTaps];
  for (int head = first_head; head < end_head; ++head) {
    for (int tap = 0; tap < taps_; ++tap) {
      inputs[tap] = input_at(step, *row.span, row.offset + tap - (taps_ - 1)) + head * size;
    }
    float* out = convolved(step, head, index);
    step.kernels.convolve(inputs, &layer_.convolution[head * size], qkv_.width, taps_, size, out);
    if (head >= 2 * layer_.key_heads) continue;
    const float length = head < layer_.key_heads ? 1 / std::sqrt(float(size)) : 1;
    step.kernels.l2_norm(out, size, length, layer_.norm.epsilon);
  }
}

void DeltaNetOp::scan(const Step& step, const Span& span, int head, uint8_t* local) const {
  const int size = layer_.head_size, first = span.first_row, key_head = layer_.key_head_of[head];
  float *decays = decays_.in(local), *betas = betas_.in(local);
  for (int t = 0; t < span.count(); ++t) {
    const float time_step = softplus(alpha_.row(first + t)[head] + layer_.decay_bias[head]);
    decays[t] = std::exp(layer_.decay_rate[head] * time_step);
    betas[t] = 1 / (1 + std::exp(-beta_.row(first + t)[head]));
  }
  uint8_t* slot = step.slots[span.slot];
  float* state = state_.in(slot) + size_t(head) * size * size;
  if (span.start == 0) std::fill_n(state, size * size, 0.f);

  step.kernels.delta_scan({
      .size = size,
      .tokens = span.count(),
      .state = state,
      .journal = journal_.in(slot) + head * journal_entry_floats(size) * kShortSpan,
      .pending = journalled(step, span),
      .queries = convolved(step, key_head, first),
      .keys = convolved(step, layer_.key_heads + key_head, first),
      .values = convolved(step, 2 * layer_.key_heads + head, first),
      .decays = decays,
      .betas = betas,
      .scratch = scan_scratch_.in(local),
  });
  for (int row = first; row < first + span.count(); ++row) {
    float* result = convolved(step, 2 * layer_.key_heads + head, row);
    layer_.norm.apply(step.kernels, result, result);
    step.kernels.glu({}, gate_.row(row) + head * size, result, 1, size,
                     out_.row(row) + head * size);
  }
}

// The conv state becomes the inputs of the journal's tokens and of the taps - 1 before them.
void DeltaNetOp::keep_inputs(const Step& step, const Span& span) const {
  const int rows = taps_ - 1 + std::min(span.count(), kShortSpan);
  float* conv_state = conv_state_.in(step.slots[span.slot]);
  for (int row = 0; row < rows; ++row, conv_state += qkv_.width) {
    std::memmove(conv_state, input_at(step, span, span.count() - rows + row),
                 qkv_.width * sizeof(float));
  }
}

void DeltaNetOp::run(const Step& step) {
  const std::vector<Span>& spans = step.batch.spans;
  for (const Span& span : spans) {
    if (span.start) continue;
    std::fill_n(conv_state_.in(step.slots[span.slot]), size_t(taps_ - 1) * qkv_.width, 0.f);
  }

  const int rows = step.batch.tokens.count, heads = qkv_.width / layer_.head_size;
  const int across = divide_up(heads, kTaskHeads);
  step.pool.run(divide_up(rows, kTaskRows) * across, [&](int task, int) {
    const int first_row = task / across * kTaskRows, first_head = task % across * kTaskHeads;
    for (int row = first_row; row < std::min(rows, first_row + kTaskRows); ++row) {
      convolve(step, row, first_head, std::min(heads, first_head + kTaskHeads));
    }
  });

  const int each = value_heads_ + 1;
  step.pool.run(int(spans.size()) * each, [&](int task, int thread) {
    const Span& span = spans[task / each];
    if (task % each == 0) return keep_inputs(step, span);
    scan(step, span, task % each - 1, step.local[thread]);
  });
}

}  // namespace pintpot
