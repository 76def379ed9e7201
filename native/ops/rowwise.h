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

class ZerosOp : public Op {
 public:
  ZerosOp(Recording&, const Value& out) : out_(out) {}

  const char* name() const override { return "norm"; }

  void run(const Step& step) override {
    step.pool.for_rows(step.rows_of(out_).count,
                       [&](int row, int) { std::fill_n(out_.row(row), out_.width, 0.f); });
  }

 private:
  const Value& out_;
};

class AddNormOp : public Op {
 public:
  AddNormOp(Recording& recording, const Value& total, const Value& x, const Norm& norm, float scale)
      : norm_(norm), scale_(scale), total_(total), x_(x) {
    norm.expect(x.width);
    expect_shape(total, x.width, x.per_output);
    normed_ = recording.local.take<float>(x.width);
  }

  const char* name() const override { return "norm"; }

  void run(const Step& step) override {
    step.pool.for_rows(step.rows_of(x_).count, [&](int row, int thread) {
      float *const normed = normed_.in(step.local[thread]), *const total = total_.row(row);
      norm_.apply(step.kernels, x_.row(row), normed);
      step.kernels.axpy(total, normed, 1, x_.width);
      if (scale_ != 1) step.kernels.scale_and_gate(total, scale_, nullptr, x_.width, total);
    });
  }

 private:
  const Norm norm_;
  const float scale_;
  const Value &total_, &x_;
  Region<float> normed_;
};

class SoftCapOp : public Op {
 public:
  SoftCapOp(Recording&, const Value& logits, float cap) : logits_(logits), cap_(cap) {
    require(cap > 0, "its logits' cap is not positive");
  }

  const char* name() const override { return "soft_cap"; }

  void run(const Step& step) override {
    constexpr int kPiece = 1 << 14;
    const int pieces = divide_up(logits_.width, kPiece);
    step.pool.run(step.rows_of(logits_).count * pieces, [&](int task, int) {
      const int first = task % pieces * kPiece;
      step.kernels.soft_cap(logits_.row(task / pieces) + first, cap_,
                            std::min(kPiece, logits_.width - first));
    });
  }

 private:
  const Value& logits_;
  const float cap_;
};

class GluOp : public Op {
 public:
  GluOp(Recording&, const Value& gate, const Value& up, const Glu& glu, const Value& out)
      : glu_(glu), gate_(gate), up_(up), out_(out) {
    expect_shape(up, gate.width, gate.per_output);
    expect_shape(out, gate.width, gate.per_output);
  }

  const char* name() const override { return "glu"; }

  void run(const Step& step) override {
    step.pool.for_rows(step.rows_of(out_).count, [&](int row, int) {
      step.kernels.glu(glu_, gate_.row(row), up_.row(row), 1, out_.width, out_.row(row));
    });
  }

 private:
  const Glu glu_;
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
