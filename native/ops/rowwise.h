// The operations that treat each row alone. ops.py has their contracts.
#pragma once

#include <algorithm>

#include "ops/weight.h"

namespace pintpot {

struct Norm {
  std::vector<float> weight;
  float epsilon;

  void apply(const Kernels& kernels, const float* x, float* out) const {
    kernels.rms_norm(x, weight.data(), epsilon, int(weight.size()), out);
  }

  void expect(int width) const {
    require(weight.size() == size_t(width), "a norm's width does not match its layer");
  }
};

inline void expect_shape(const Value& value, int64_t width, bool per_output) {
  require(value.width == width && value.per_output == per_output,
          "the shapes of two operations do not match");
}

// Batch has checked the token ids against the table's rows.
class EmbedOp : public Op {
 public:
  EmbedOp(Recording&, const Weight& table, float scale, const Value& out)
      : table_(table), scale_(scale), out_(out) {
    expect_shape(out, table.columns(), false);
  }

  const char* name() const override { return "embed"; }

  void run(const Step& step) override {
    step.pool.for_rows(step.batch.tokens.count, [&](int index, int) {
      const Row& row = step.batch.rows[index];
      if (row.embedding) {
        std::copy_n(row.embedding, out_.width, out_.row(index));
      } else {
        table_.type().dequantize_row(table_.matrix(), row.token(), out_.row(index));
        if (scale_ == 1) return;
        step.kernels.scale_and_gate(out_.row(index), scale_, nullptr, out_.width, out_.row(index));
      }
    });
  }

 private:
  const Weight table_;
  const float scale_;
  const Value& out_;
};

class NormOp : public Op {
 public:
  NormOp(Recording&, const Value& x, const Norm& norm, const Value& out)
      : norm_(norm), x_(x), out_(out) {
    norm.expect(x.width);
    expect_shape(out, x.width, x.per_output);
  }

  const char* name() const override { return "norm"; }

  void run(const Step& step) override {
    step.pool.for_rows(step.rows_of(x_).count, [&](int row, int) {
      norm_.apply(step.kernels, x_.row(row), out_.row(row));
    });
  }

 private:
  const Norm norm_;
  const Value &x_, &out_;
};

class SwigluOp : public Op {
 public:
  SwigluOp(Recording&, const Value& gate, const Value& up, const Value& out)
      : gate_(gate), up_(up), out_(out) {
    expect_shape(up, gate.width, gate.per_output);
    expect_shape(out, gate.width, gate.per_output);
  }

  const char* name() const override { return "swiglu"; }

  void run(const Step& step) override {
    step.pool.for_rows(step.rows_of(out_).count, [&](int row, int) {
      step.kernels.swiglu(gate_.row(row), up_.row(row), out_.width, out_.row(row));
    });
  }

 private:
  const Value &gate_, &up_, &out_;
};

class OutputsOp : public Op {
 public:
  OutputsOp(Recording&, const Value& x, const Value& out) : x_(x), out_(out) {
    expect_shape(x, out.width, false);
    expect_shape(out, x.width, true);
  }

  const char* name() const override { return "outputs"; }

  void run(const Step& step) override {
    step.pool.for_rows(step.batch.outputs.count, [&](int row, int) {
      std::copy_n(x_.row(step.batch.output_rows[row]), x_.width, out_.row(row));
    });
  }

 private:
  const Value &x_, &out_;
};

}  // namespace pintpot
