#include "ops/top_logits.h"

#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "ops/project.h"
#include "ops/rowwise.h"
#include "sampling/row_sampler.h"

namespace pintpot {
namespace {

// In standard deviations of the copy's error. One logit in three million exceeds its bound, and
// that matters only if it is among the best k while its bound is not even among the best 2k + 14.
constexpr float kMargin = 5;
constexpr int kGathered = 64, kTaskTokens = 4096;
// Where more than one token in this many is left, reading all their rows in order is faster.
constexpr int kSparse = 4;

}  // namespace

TopLogitsOp::TopLogitsOp(Recording& recording, const Value& x, const Weight& head,
                         const Value& logits)
    : x_(x), logits_(logits), head_(head) {
  head.expect(1, logits.width, x.width);
  expect_shape(logits, head.rows(), true);
  expect_shape(x, head.columns(), true);
  require(x.width % kGroup == 0 && !head.type().scales_blocks && !head.has_bias(),
          "its head can have no small copy");
  formats_.add_reader(head);
  const int rows = x.max_rows(recording.capacity);
  quantized_ = recording.shared.take<uint8_t>(rows, formats_.row_bytes());
  coarse_inputs_ = recording.shared.take<uint8_t>(rows, coarse_input_bytes(x.width));
  gathered_ = recording.local.take<uint8_t>(kGathered, head.matrix().row_bytes);
  matmul_scratch_ = recording.local.take<uint8_t>(matmul_scratch_bytes(x.width));
}

// From a sample of the rows. Any values would give true bounds, and these give close ones.
void TopLogitsOp::measure_columns() {
  const int columns = x_.width, count = std::min(head_.rows(), 1024);
  std::vector<float> row(columns);
  std::vector<double> sums(columns), squares(columns);
  for (int i = 0; i < count; ++i) {
    head_.type().dequantize_row(head_.matrix(), int64_t(i) * head_.rows() / count, row.data());
    for (int c = 0; c < columns; ++c) sums[c] += row[c], squares[c] += double(row[c]) * row[c];
  }
  std::mt19937 random;
  for (int c = 0; c < columns; ++c) {
    const double mean = sums[c] / count, spread = std::sqrt(squares[c] / count - mean * mean);
    mean_.push_back(mean);
    spread_.push_back(spread > 1e-10 ? spread : 1);
    dither_.push_back((random() * 0x1p-32f - 0.5f) * 0.999f);  // a code must not round to 8
  }
}

void TopLogitsOp::make_copy(const Kernels& kernels, ThreadPool& pool) {
  require(!copy_, "the head has its copy");
  const size_t columns = x_.width;
  uint8_t* const copy = copy_.emplace(coarse_bytes(head_.rows(), columns)).data();
  measure_columns();
  std::vector<float> buffers(pool.threads() * kCoarseRows * columns), inverse;
  for (float spread : spread_) inverse.push_back(1 / spread);
  auto pack = [&](int tile, int thread) {
    float* const rows = &buffers[thread * kCoarseRows * columns];
    for (int r = 0; r < kCoarseRows; ++r) {
      float* const row = rows + r * columns;
      const int index = std::min(tile * kCoarseRows + r, head_.rows() - 1);
      head_.type().dequantize_row(head_.matrix(), index, row);
      kernels.axpy(row, mean_.data(), -1, columns);
      kernels.multiply(row, inverse.data(), columns, row);
    }
    kernels.coarse_head.pack(rows, columns, dither_.data(),
                             copy + coarse_bytes(tile * kCoarseRows, columns));
  };
  pool.for_rows(divide_up(head_.rows(), kCoarseRows), pack, 64);
}

Activations TopLogitsOp::input(const Workspace& work, int row) const {
  return {x_.row(row), quantized_.in(work.shared) + row * formats_.row_bytes()};
}

void TopLogitsOp::prepare(const Step& step, int row, uint8_t* local) {
  const float* const x = x_.row(row);
  formats_.convert(step.kernels, kMatvec, input(step, row), matmul_scratch_.in(local));
  float* const scaled = reinterpret_cast<float*>(matmul_scratch_.in(local));
  step.kernels.multiply(x, spread_.data(), x_.width, scaled);
  uint8_t* const coarse = coarse_inputs_.in(step.shared) + row * coarse_input_bytes(x_.width);
  step.kernels.coarse_head.prepare(scaled, x_.width, dither_.data(), coarse);
  operands_[row] = {coarse, logits_.row(row)};
  rows_[row] = {step.batch.rows[step.batch.output_rows[row]].span,
                std::inner_product(x, x + x_.width, mean_.begin(), 0.f), -INFINITY};
}

// out[i] = the logit of tokens[i]. A row's product does not depend on the rows beside it.
void TopLogitsOp::score(const Step& step, int row, std::span<const int> tokens, uint8_t* local,
                        float* out) const {
  const Matrix head = head_.matrix();
  Matrix gathered = head;
  gathered.data = gathered_.in(local);
  for (size_t first = 0; first < tokens.size(); first += kGathered) {
    gathered.rows = std::min<size_t>(kGathered, tokens.size() - first);
    for (int i = 0; i < gathered.rows; ++i) {
      std::memcpy(gathered_.in(local) + i * head.row_bytes,
                  head.data + tokens[first + i] * head.row_bytes, head.row_bytes);
    }
    const Operand operand = {formats_.input(head_, kMatvec, input(step, row)), out + first};
    head_.type().multiply[kMatvec](
        {gathered, 0, gathered.rows, &operand, 1, false, matmul_scratch_.in(local)});
  }
}

// The k-th best of the tokens with the highest bounds can be no better than the k-th best of all.
void TopLogitsOp::find_floor(const Step& step, int row, uint8_t* local) {
  const Span& span = *rows_[row].span;
  const std::span bounds(logits_.row(row), logits_.width);
  for (int token : span.adjusted) bounds[token] = -INFINITY;
  const RowSampler ranked(*step.kernels.logits, bounds);
  std::vector<int> tokens;
  if (std::isfinite(ranked.peak())) {
    for (const Candidate& each : ranked.top_k(2 * span.top_k + 14)) tokens.push_back(each.id);
  }
  // These are scored whatever their bounds, so that the tokens which set the floor never fall under
  // it.
  for (int token : span.adjusted) bounds[token] = INFINITY;
  for (int token : tokens) bounds[token] = INFINITY;
  std::vector<float> logits(tokens.size());
  score(step, row, tokens, local, logits.data());
  std::erase_if(logits, [](float logit) { return !std::isfinite(logit); });
  if (span.top_k == 0 || logits.size() < size_t(span.top_k)) return;
  std::ranges::nth_element(logits, logits.begin() + span.top_k - 1, std::greater());
  rows_[row].floor = logits[span.top_k - 1] - rows_[row].offset;
}

// Replaces the bounds of tokens [first, end) with their logits, or with -inf.
void TopLogitsOp::finish(const Step& step, int row, int first, int end, uint8_t* local) const {
  float* const logits = logits_.row(row);
  const float floor = rows_[row].floor;
  int tokens[kTaskTokens], count = 0;
  for (int token = first; token < end; ++token) {
    if (!(logits[token] < floor)) [[unlikely]] {  // a NaN stays in, so that damage shows
      tokens[count++] = token;
    }
  }
  if (count > (end - first) / kSparse) {
    const Operand operand = {formats_.input(head_, kMatvec, input(step, row)), logits};
    return head_.type().multiply[kMatvec](
        {head_.matrix(), first, end, &operand, 1, false, matmul_scratch_.in(local)});
  }
  float scores[kTaskTokens / kSparse];
  score(step, row, {tokens, size_t(count)}, local, scores);
  std::fill(logits + first, logits + end, -INFINITY);
  for (int i = 0; i < count; ++i) logits[tokens[i]] = scores[i];
}

void TopLogitsOp::run(const Step& step) {
  const int rows = step.batch.outputs.count, vocabulary = head_.rows();
  require(copy_ && rows == step.batch.outputs.short_count, "the step needs the whole head");
  if (rows == 0) return;
  rows_.resize(rows), operands_.resize(rows);
  step.pool.for_rows(rows, [&](int row, int thread) { prepare(step, row, step.local[thread]); });

  const size_t row_bytes = coarse_bytes(kCoarseRows, x_.width) / kCoarseRows;
  std::vector<int> ends = {0};
  while (const int left = vocabulary - ends.back()) {
    ends.push_back(ends.back() +
                   next_task_rows(left, row_bytes, left * row_bytes, step.pool.threads()));
  }
  step.pool.run(int(ends.size()) - 1, [&](int task, int) {
    step.kernels.coarse_head.bound(
        {copy_->data(), x_.width, ends[task], ends[task + 1], operands_.data(), rows, kMargin});
  });

  step.pool.run(rows, [&](int row, int thread) { find_floor(step, row, step.local[thread]); });
  step.pool.run(rows * divide_up(vocabulary, kTaskTokens), [&](int task, int thread) {
    const int first = task / rows * kTaskTokens;
    finish(step, task % rows, first, std::min(first + kTaskTokens, vocabulary), step.local[thread]);
  });
}

}  // namespace pintpot
