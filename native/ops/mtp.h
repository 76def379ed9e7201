// The operations that only a multi-token prediction layer needs. ops.py has their contracts.
#pragma once

#include "ops/rowwise.h"

namespace pintpot {

// A slot holds the state from before its journal's first token, then that of each token in it.
class PreviousHiddenOp : public Op {
 public:
  PreviousHiddenOp(Recording& recording, const Value& x, const Norm& norm, const Value& out)
      : norm_(norm), x_(x), out_(out) {
    norm.expect(x.width);
    for (const Value* value : {&x, &out}) expect_shape(*value, x.width, false);
    window_ = recording.slot.take<float>(kShortSpan + 1, x.width);
  }

  const char* name() const override { return "carry"; }

  std::span<float> kept(uint8_t* slot, int journalled) const {
    return {window_.in(slot) + size_t(journalled) * x_.width, size_t(x_.width)};
  }

  void run(const Step& step) override {
    step.pool.for_rows(step.batch.tokens.count, [&](int index, int) {
      const Span& span = *step.batch.rows[index].span;
      if (index > span.first_row) {
        norm_.apply(step.kernels, x_.row(index - 1), out_.row(index));
      } else if (span.start) {
        std::ranges::copy(kept(step.slots[span.slot], step.journalled[span.slot]), out_.row(index));
      } else {
        std::fill_n(out_.row(index), out_.width, 0.f);
      }
    });
    for (const Span& span : step.batch.spans) {
      const int journalled = std::min(span.count(), kShortSpan);
      const int end = span.first_row + span.count();
      uint8_t* slot = step.slots[span.slot];
      for (int i = 0; i < journalled; ++i) {
        std::copy_n(out_.row(end - journalled + i), out_.width, kept(slot, i).data());
      }
      norm_.apply(step.kernels, x_.row(end - 1), kept(slot, journalled).data());
    }
  }

 private:
  const Norm norm_;
  const Value &x_, &out_;
  Region<float> window_;
};

// Two norms, side by side.
class ConcatNormsOp : public Op {
 public:
  ConcatNormsOp(Recording&, const Value& first, const Norm& first_norm, const Value& second,
                const Norm& second_norm, const Value& out)
      : first_norm_(first_norm),
        second_norm_(second_norm),
        first_(first),
        second_(second),
        out_(out) {
    first_norm.expect(first.width);
    second_norm.expect(second.width);
    expect_shape(second, second.width, first.per_output);
    expect_shape(out, int64_t(first.width) + second.width, first.per_output);
  }

  const char* name() const override { return "norm"; }

  void run(const Step& step) override {
    step.pool.for_rows(step.rows_of(out_).count, [&](int row, int) {
      first_norm_.apply(step.kernels, first_.row(row), out_.row(row));
      second_norm_.apply(step.kernels, second_.row(row), out_.row(row) + first_.width);
    });
  }

 private:
  const Norm first_norm_, second_norm_;
  const Value &first_, &second_, &out_;
};

// The reverse of OutputsOp.
class ScatterOutputsOp : public Op {
 public:
  ScatterOutputsOp(Recording&, const Value& x, const Value& outputs) : x_(x), outputs_(outputs) {
    expect_shape(x, outputs.width, false);
    expect_shape(outputs, x.width, true);
  }

  const char* name() const override { return "outputs"; }

  void run(const Step& step) override {
    step.pool.for_rows(step.batch.outputs.count, [&](int row, int) {
      std::copy_n(outputs_.row(row), x_.width, x_.row(step.batch.output_rows[row]));
    });
  }

 private:
  const Value &x_, &outputs_;
};

}  // namespace pintpot
