// One step's spans, checked, and laid out as rows. step.py has the contract.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/table.h"

namespace pintpot {

constexpr int32_t kEmbedded = -1;

struct Capacity {
  int pages, slots, step_tokens, step_spans, step_outputs, threads;
};

struct Span {
  std::span<const int32_t> tokens, pages;
  std::span<const int32_t> positions;  // empty, or three for each token
  std::span<const float> embeddings;
  int start, slot, outputs;
  bool as_long = false;
  int top_k = 0;
  std::span<const int32_t> adjusted = {};

  // Set by Batch.
  int first_row = 0, first_output = 0;

  int count() const { return int(tokens.size()); }
  bool is_short() const { return count() <= kShortSpan && !as_long; }
};

// The rows of one path are together, the matvec's first.
struct RowSet {
  int count = 0, short_count = 0;

  Path path_of(int row) const { return row < short_count ? kMatvec : kGemm; }
  int first(Path path) const { return path == kMatvec ? 0 : short_count; }
  int end(Path path) const { return path == kMatvec ? short_count : count; }
};

struct Row {
  const Span* span;
  int offset;              // in the span
  const float* embedding;  // in place of the token's, or null

  int32_t token() const { return span->tokens[offset]; }
  int cache_index() const { return span->start + offset; }
  int32_t position(int axis) const {
    return span->positions.empty() ? cache_index() : span->positions[3 * offset + axis];
  }
};

// What a step's ids and embeddings are checked against.
struct InputShape {
  int vocabulary = 0, hidden = 0;
  bool recurrent = false;
};

struct Batch {
  Batch(std::vector<Span> spans, const Capacity& capacity, const InputShape& shape);
  Batch(const Batch&) = delete;

  std::vector<Span> spans;  // in the caller's order
  std::vector<Row> rows;
  std::vector<int> output_rows;
  RowSet tokens, outputs;
};

}  // namespace pintpot
