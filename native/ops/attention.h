// Causal attention over paged keys and values.
//
// A long span is divided into tasks by tokens. A short one has too few, so its KV is split instead,
// as in flash-decoding: runs of pages go round-robin to a fixed number of splits, which are merged.
// The split depends only on the cache index, and its scratch space does not grow with depth.
#pragma once

#include <cmath>
#include <optional>

#include "kernels/attention/table.h"
#include "ops/rowwise.h"
#include "ops/window_ring.h"

namespace pintpot {

struct Rope {
  std::vector<float> frequencies;
  std::vector<int32_t> axes;
  bool adjacent;
  float magnitude = 1;  // of the cosines and sines
};

struct Attention {
  int heads, kv_heads, head_size;
  Rope rope;
  std::optional<Norm> query_norm, key_norm;
  bool gated;
  const CodecKernels *key_codec, *value_codec;
  bool skips_first = false;
  double scale = 1 / std::sqrt(head_size);  // of the scores
  std::optional<Norm> value_norm = {};
  int window = 0;
  std::vector<float> sinks = {};
};

class AttentionOp : public Op {
 public:
  AttentionOp(Recording& recording, const Value& queries, const Value& keys, const Value& values,
              const Attention& layer, const Value& out);
  // Only stores.
  AttentionOp(Recording& recording, const Value& keys, const Value& values, const Attention& layer);

  const char* name() const override { return "attention"; }
  void run(const Step& step) override;

 private:
  // The query heads of one KV head, for some rows of one span, over one split or all pages.
  struct Task {
    int first_row, rows, kv_head, split;
  };
  static constexpr int kAllPages = -1;

  uint8_t* key_block(const Step& step, const Span& span, int page, int kv_head) const;
  int splits_up_to(int cache_index) const;
  int page_from(int page, int split) const;
  size_t partial_index(int row, int head, int split) const;
  void prepare(const Step& step, int row, uint8_t* local) const;
  void find_writes(const Step& step);
  void plan(const Step& step);
  void attend(const Step& step, const Task& task, uint8_t* local) const;
  void merge(const Step& step, int row, int head) const;
  void write_output(const Step& step, int row, int head, float* sums, SoftmaxState softmax) const;

  const Value &keys_, &values_;
  const Value *queries_ = nullptr, *out_ = nullptr;
  const Attention layer_;
  int group_, max_task_rows_;
  int splits_;
  size_t key_bytes_, head_bytes_;
  std::optional<WindowRing> ring_;  // in place of `blocks_`
  Region<uint8_t> blocks_, scratch_;
  Region<float> partial_sums_, head_, cos_sin_, task_queries_, sums_, scores_, rescales_;
  Region<SoftmaxState> partial_softmaxes_, softmaxes_;
  std::vector<Task> tasks_;
  std::vector<int> writes_;  // the row that each task of `prepare` starts at, then the end
};

}  // namespace pintpot
