// The output head in two stages, for a step whose spans need only their best few logits.
//
// A small copy of the head gives each logit an upper bound. The head itself then scores every token
// whose bound reaches the k-th best logit, with the bits that ProjectOp would give.
#pragma once

#include <optional>

#include "ops/activations.h"

namespace pintpot {

class TopLogitsOp : public Op {
 public:
  TopLogitsOp(Recording& recording, const Value& x, const Weight& head, const Value& logits);

  const char* name() const override { return "top_logits"; }
  // Call it once, before `run`.
  void make_copy(const Kernels& kernels, ThreadPool& pool);
  void run(const Step& step) override;

 private:
  struct Row {
    const Span* span;
    float offset;  // what the head's mean row adds to every logit
    float floor;   // a bound below this rules its token out
  };

  void measure_columns();
  Activations input(const Workspace& work, int row) const;
  void prepare(const Step& step, int row, uint8_t* local);
  void find_floor(const Step& step, int row, uint8_t* local);
  void score(const Step& step, int row, std::span<const int> tokens, uint8_t* local,
             float* out) const;
  void finish(const Step& step, int row, int first, int end, uint8_t* local) const;

  const Value &x_, &logits_;
  const Weight head_;
  InputFormats formats_;
  // The copy is of (head - mean) / spread, column by column, which rounds with less error.
  std::vector<float> mean_, spread_, dither_;
  std::optional<Arena> copy_;
  Region<uint8_t> quantized_, coarse_inputs_, gathered_, matmul_scratch_;
  std::vector<Row> rows_;
  std::vector<Operand> operands_;
};

}  // namespace pintpot
