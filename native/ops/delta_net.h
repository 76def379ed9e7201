// Gated DeltaNet: a causal convolution over all channels, then one scan for each value head.
//
// A slot holds the state from before its last few tokens, and a journal of those tokens: their
// updates to each head's state, and their inputs to the convolution.
#pragma once

#include "ops/rowwise.h"

namespace pintpot {

struct DeltaNet {
  int key_heads, head_size;
  std::vector<int32_t> key_head_of;
  std::vector<float> convolution, decay_rate, decay_bias;
  Norm norm;
};

class DeltaNetOp : public Op {
 public:
  DeltaNetOp(Recording& recording, const Value& qkv, const Value& gate, const Value& alpha,
             const Value& beta, const DeltaNet& layer, const Value& out);

  const char* name() const override { return "delta_net"; }
  void run(const Step& step) override;

 private:
  float* convolved(const Step& step, int head, int row) const;
  const float* input_at(const Step& step, const Span& span, int offset) const;
  void convolve(const Step& step, int row, int first_head, int end_head) const;
  void scan(const Step& step, const Span& span, int head, uint8_t* local) const;
  void keep_inputs(const Step& step, const Span& span) const;

  const Value &qkv_, &gate_, &alpha_, &beta_, &out_;
  const DeltaNet layer_;
  const int value_heads_;
  int taps_;
  Region<float> state_, journal_, conv_state_, convolved_, decays_, betas_, scan_scratch_;
};

}  // namespace pintpot
