#include "ops/attention.h"

#include <cmath>
#include <numbers>

namespace pintpot {
namespace {

constexpr int kMostSplits = 16;
constexpr int kPagesInRun = 2;
// Query heads in a task: they share each read of a page, and with their sums they fit in L2.
constexpr int kTaskQueries = 192;

// `cos_sin` holds a cosine and a sine for each pair.
void apply_rope(const Rope& rope, const float* cos_sin, float* head) {
  const size_t pairs = rope.frequencies.size();
  for (size_t i = 0; i < pairs; ++i) {
    float &first = head[rope.adjacent ? 2 * i : i],
          &second = head[rope.adjacent ? 2 * i + 1 : i + pairs];
    const float a = first, b = second, cosine = cos_sin[2 * i], sine = cos_sin[2 * i + 1];
    first = a * cosine - b * sine;
    second = b * cosine + a * sine;
  }
}

void check_layer(const Attention& layer) {
  const int size = layer.head_size;
  require(size > 0 && size <= kMaxHeadSize && size % kGroup == 0,
          "its attention heads are not a multiple of 32 wide, up to 1024");
  require(layer.heads > 0 && layer.kv_heads > 0 && layer.heads % layer.kv_heads == 0,
          "its KV heads do not divide its query heads");
  for (const CodecKernels* codec : {layer.key_codec, layer.value_codec}) {
    require(size % codec->head_multiple == 0,
            "turbo KV codecs need attention heads that are a multiple of 64 wide: use q8_0, q5_0 "
            "or q4_0");
  }
  const Rope& rope = layer.rope;
  require(
      2 * rope.frequencies.size() <= size_t(size) && rope.axes.size() == rope.frequencies.size(),
      "its rope does not fit its heads");
  for (int32_t axis : rope.axes) require(axis >= 0 && axis < 3, "a position has three axes");
  if (layer.query_norm) layer.query_norm->expect(size);
  if (layer.key_norm) layer.key_norm->expect(size);
  if (layer.value_norm) layer.value_norm->expect(size);
  require(layer.window >= 0 && layer.window <= kMaxWidth, "its window is out of range");
  require(layer.sinks.empty() || layer.sinks.size() == size_t(layer.heads),
          "its attention sinks do not match its heads");
}

}  // namespace

AttentionOp::AttentionOp(Recording& recording, const Value& keys, const Value& values,
                         const Attention& layer)
    : keys_(keys), values_(values), layer_(layer) {
  check_layer(layer);
  const int64_t size = layer.head_size;
  expect_shape(keys, layer.kv_heads * size, false);
  expect_shape(values, layer.kv_heads * size, false);
  key_bytes_ = layer.key_codec->block_bytes(size);
  head_bytes_ = key_bytes_ + layer.value_codec->block_bytes(size);
  const size_t page_bytes = layer.kv_heads * head_bytes_;
  if (layer.window) {
    ring_.emplace(recording, layer.window, page_bytes);
    splits_ = std::clamp(layer.window / (kPagesInRun * kPageTokens), 1, kMostSplits);
  } else {
    blocks_ = recording.page.take<uint8_t>(page_bytes);
    splits_ = kMostSplits;
  }
  head_ = recording.local.take<float>(size);
  cos_sin_ = recording.local.take<float>(size);
}

AttentionOp::AttentionOp(Recording& recording, const Value& queries, const Value& keys,
                         const Value& values, const Attention& layer, const Value& out)
    : AttentionOp(recording, keys, values, layer) {
  queries_ = &queries;
  out_ = &out;
  const int64_t size = layer.head_size;
  expect_shape(queries, layer.heads * size * (layer.gated ? 2 : 1), false);
  expect_shape(out, layer.heads * size, false);
  group_ = layer.heads / layer.kv_heads;
  max_task_rows_ = std::max(kShortSpan, kTaskQueries / group_);

  const Capacity& capacity = recording.capacity;
  const size_t short_rows = std::min(capacity.step_tokens, capacity.step_spans * kShortSpan);
  partial_sums_ = recording.shared.take<float>(short_rows * splits_, out.width);
  partial_softmaxes_ = recording.shared.take<SoftmaxState>(short_rows * splits_, layer.heads);
  const size_t task_queries = size_t(max_task_rows_) * group_;
  task_queries_ = recording.local.take<float>(task_queries, size);
  sums_ = recording.local.take<float>(task_queries, size);
  scores_ = recording.local.take<float>(task_queries, kPageTokens);
  rescales_ = recording.local.take<float>(task_queries);
  softmaxes_ = recording.local.take<SoftmaxState>(task_queries);
  scratch_ = recording.local.take<uint8_t>(block_scratch_bytes(size, task_queries));
}

// The head's values follow its keys.
uint8_t* AttentionOp::key_block(const Step& step, const Span& span, int page, int kv_head) const {
  uint8_t* const first =
      ring_ ? ring_->page(step, span, page) : blocks_.in(step.pages[span.pages[page]]);
  return first + kv_head * head_bytes_;
}

int AttentionOp::splits_up_to(int cache_index) const {
  return std::min(splits_, cache_index / (kPagesInRun * kPageTokens) + 1);
}

// The split's first page from this one on.
int AttentionOp::page_from(int page, int split) const {
  if (split == kAllPages) return page;
  const int run = page / kPagesInRun, ahead = (split + splits_ - run % splits_) % splits_;
  return ahead ? (run + ahead) * kPagesInRun : page;
}

size_t AttentionOp::partial_index(int row, int head, int split) const {
  return (size_t(row) * layer_.heads + head) * splits_ + split;
}

// Stores the row's keys and values. Its queries wait in `out_` until their results replace them.
void AttentionOp::prepare(const Step& step, int index, uint8_t* local) const {
  const Row& row = step.batch.rows[index];
  const int size = layer_.head_size;
  float* cos_sin = cos_sin_.in(local);
  for (size_t i = 0; i < layer_.rope.axes.size(); ++i) {
    // In float32 the angle would be off by a hundredth of a radian near the end of the context.
    const double angle = double(row.position(layer_.rope.axes[i])) * layer_.rope.frequencies[i];
    cos_sin[2 * i] = layer_.rope.magnitude * std::cos(angle);
    cos_sin[2 * i + 1] = layer_.rope.magnitude * std::sin(angle);
  }
  auto normalise = [&](const float* head, const std::optional<Norm>& norm, float* out) {
    if (norm) {
      norm->apply(step.kernels, head, out);
    } else {
      std::copy_n(head, size, out);
    }
  };
  auto finish = [&](const float* head, const std::optional<Norm>& norm, float* out) {
    normalise(head, norm, out);
    apply_rope(layer_.rope, cos_sin, out);
    if (layer_.key_codec->rotated) step.kernels.attention->rotate(out, size);
  };

  for (int head = 0; queries_ && head < layer_.heads; ++head) {
    const int stride = queries_->width / layer_.heads;
    finish(queries_->row(index) + head * stride, layer_.query_norm, out_->row(index) + head * size);
  }
  const int page = row.cache_index() / kPageTokens, token = row.cache_index() % kPageTokens;
  for (int head = 0; head < layer_.kv_heads; ++head) {
    uint8_t* block = key_block(step, *row.span, page, head);
    float* stored = head_.in(local);
    finish(keys_.row(index) + head * size, layer_.key_norm, stored);
    layer_.key_codec->store_key(block, size, token, stored);
    normalise(values_.row(index) + head * size, layer_.value_norm, stored);
    if (layer_.value_codec->rotated) step.kernels.attention->rotate(stored, size);
    layer_.value_codec->store_value(block + key_bytes_, size, token, stored);
  }
}

// The tokens of a panel share bytes, so one thread stores them all. Short spans go together.
void AttentionOp::find_writes(const Step& step) {
  writes_.assign(1, 0);
  const int count = step.batch.tokens.count;
  for (int index = 1; index < count; ++index) {
    const Row& row = step.batch.rows[index];
    const bool starts_panel = row.offset == 0 || row.cache_index() % kPanel == 0;
    if (starts_panel && index - writes_.back() >= kShortSpan) writes_.push_back(index);
  }
  writes_.push_back(count);
}

void AttentionOp::plan(const Step& step) {
  tasks_.clear();
  for (const Span& span : step.batch.spans) {
    const int count = span.count();
    if (span.is_short()) {
      for (int split = 0; split < splits_up_to(span.start + count - 1); ++split) {
        for (int head = 0; head < layer_.kv_heads; ++head) {
          tasks_.push_back({span.first_row, count, head, split});
        }
      }
      continue;
    }
    const int tiles = divide_up(2 * step.pool.threads(), layer_.kv_heads);
    const int rows = std::min(max_task_rows_, divide_up(count, tiles));
    // The last rows see the most, so they start first.
    for (int end = count; end > 0; end -= rows) {
      const int first = std::max(0, end - rows);
      for (int head = 0; head < layer_.kv_heads; ++head) {
        tasks_.push_back({span.first_row + first, end - first, head, kAllPages});
      }
    }
  }
}

void AttentionOp::attend(const Step& step, const Task& task, uint8_t* local) const {
  const Row& first = step.batch.rows[task.first_row];
  const int size = layer_.head_size, count = task.rows * group_;
  const int length = first.cache_index() + task.rows;
  float *queries = task_queries_.in(local), *sums = sums_.in(local), *scores = scores_.in(local);
  float* rescales = rescales_.in(local);
  SoftmaxState* softmaxes = softmaxes_.in(local);
  uint8_t* scratch = scratch_.in(local);

  const float scale = std::numbers::log2e * layer_.scale;  // the softmax is in base 2
  const size_t width = size_t(group_) * size;
  for (int row = 0; row < task.rows; ++row) {
    step.kernels.scale_and_gate(out_->row(task.first_row + row) + task.kv_head * width, scale,
                                nullptr, int(width), queries + row * width);
  }
  const Path path = step.batch.tokens.path_of(task.first_row);
  for (int i = 0; i < count; ++i)
    layer_.key_codec->pack_query(queries + size_t(i) * size, size, path);
  std::fill_n(sums, task.rows * width, 0.f);
  std::fill_n(softmaxes, count, SoftmaxState{});

  // The first token in the first row's window. Without one, it is below 0 for every row.
  const int oldest = first.cache_index() + 1 - (layer_.window ? layer_.window : length);
  for (int page = page_from(std::max(oldest, 0) / kPageTokens, task.split), next;
       page * kPageTokens < length; page = next) {
    next = page_from(page + 1, task.split);
    const uint8_t *keys = key_block(step, *first.span, page, task.kv_head),
                  *values = keys + key_bytes_;
    const uint8_t* next_keys =
        next * kPageTokens < length ? key_block(step, *first.span, next, task.kv_head) : keys;
    const int tokens = std::min(kPageTokens, length - page * kPageTokens);
    const int visible = first.cache_index() + 1 - page * kPageTokens;
    // The first rows may all lie before this page, and the last ones' windows after it.
    const int expired = oldest - page * kPageTokens;  // for the first row, and one more for each
    const int blind = std::max(0, 1 - visible), end = std::min(task.rows, kPageTokens - expired);
    const int from = blind * group_, seeing = end * group_ - from;
    layer_.key_codec->score(
        {keys, size, tokens, seeing, values, head_bytes_ - key_bytes_, scratch, path},
        queries + size_t(from) * size, scores);
    for (int i = 0; layer_.skips_first && page == 0 && i < seeing; ++i) {
      scores[size_t(i) * kPageTokens] = -INFINITY;
    }
    for (int row = std::max(blind, 1 - expired); row < end; ++row) {
      for (int i = row * group_ - from, stop = i + group_; i < stop; ++i) {
        std::fill_n(scores + size_t(i) * kPageTokens, expired + row, -INFINITY);
      }
    }
    for (int row = blind, i = 0, rows; row < end; row += rows, i += rows * group_) {
      rows = visible + row < kPageTokens ? 1 : end - row;
      step.kernels.attention->online_softmax(scores + size_t(i) * kPageTokens, rows * group_,
                                             visible + row, softmaxes + from + i, rescales + i);
    }
    layer_.value_codec->sum_values(
        {values, size, tokens, seeing, next_keys, key_bytes_, scratch, path}, scores, rescales,
        sums + size_t(from) * size);
  }

  for (int i = 0; i < count; ++i, sums += size) {
    const int row = task.first_row + i / group_, head = task.kv_head * group_ + i % group_;
    if (task.split == kAllPages) {
      write_output(step, row, head, sums, softmaxes[i]);
    } else {
      const size_t partial = partial_index(row, head, task.split);
      std::copy_n(sums, size, partial_sums_.in(step.shared) + partial * size);
      partial_softmaxes_.in(step.shared)[partial] = softmaxes[i];
    }
  }
}

void AttentionOp::merge(const Step& step, int row, int head) const {
  const int size = layer_.head_size, splits = splits_up_to(step.batch.rows[row].cache_index());
  const SoftmaxState* softmaxes = partial_softmaxes_.in(step.shared) + partial_index(row, head, 0);
  const float* partials = partial_sums_.in(step.shared) + partial_index(row, head, 0) * size;
  SoftmaxState whole;
  for (int i = 0; i < splits; ++i) whole.highest = std::max(whole.highest, softmaxes[i].highest);
  float* sums = out_->row(row) + head * size;
  std::fill_n(sums, size, 0.f);
  for (int i = 0; i < splits; ++i) {
    const float factor = std::exp2(softmaxes[i].highest - whole.highest);
    step.kernels.axpy(sums, partials + i * size, factor, size);
    whole.total += softmaxes[i].total * factor;
  }
  write_output(step, row, head, sums, whole);
}

void AttentionOp::write_output(const Step& step, int row, int head, float* sums,
                               SoftmaxState softmax) const {
  const int size = layer_.head_size;
  if (layer_.value_codec->rotated) step.kernels.attention->unrotate(sums, size);
  const float* gate = layer_.gated ? queries_->row(row) + (2 * head + 1) * size : nullptr;
  if (!layer_.sinks.empty()) {
    softmax.total += std::exp2(layer_.sinks[head] * std::numbers::log2e_v<float> - softmax.highest);
  }
  step.kernels.scale_and_gate(sums, 1 / softmax.total, gate, size, out_->row(row) + head * size);
}

void AttentionOp::run(const Step& step) {
  const RowSet& rows = step.batch.tokens;
  if (ring_) ring_->begin(step);
  find_writes(step);
  step.pool.run(int(writes_.size()) - 1, [&](int index, int thread) {
    for (int row = writes_[index]; row < writes_[index + 1]; ++row) {
      prepare(step, row, step.local[thread]);
    }
  });
  if (!queries_) return;
  plan(step);
  step.pool.run(int(tasks_.size()),
                [&](int index, int thread) { attend(step, tasks_[index], step.local[thread]); });
  step.pool.for_rows(rows.short_count * layer_.heads,
                     [&](int i, int) { merge(step, i / layer_.heads, i % layer_.heads); });
  if (ring_) ring_->end(step);
}

}  // namespace pintpot
