#include "runtime/batch.h"

#include <algorithm>

#include "runtime/check.h"

namespace pintpot {
namespace {

void check_span(const Span& span, const Capacity& capacity, const InputShape& shape) {
  const size_t count = span.tokens.size();
  require(count > 0 && span.outputs >= 0 && size_t(span.outputs) <= count,
          "invalid step: a span is shorter than its outputs");
  size_t embedded = 0;
  for (int32_t token : span.tokens) {
    require(token >= kEmbedded && token < shape.vocabulary,
            "invalid step: a token id is out of range");
    embedded += token == kEmbedded;
  }
  for (int32_t token : span.adjusted) {
    require(token >= 0 && token < shape.vocabulary, "invalid step: a token id is out of range");
  }
  require(span.top_k >= 0 && span.top_k <= shape.vocabulary, "invalid step: top_k is out of range");
  require(span.start >= 0 &&
              span.start + count <= std::min<size_t>(span.pages.size() * kPageTokens, 1 << 30),
          "invalid step: a span has too few pages");
  for (int32_t page : span.pages) {
    require(page >= 0 && page < capacity.pages, "invalid step: no such page");
  }
  require(span.positions.empty() || span.positions.size() == 3 * count,
          "invalid step: positions are not [tokens, 3]");
  require(span.embeddings.size() == embedded * shape.hidden,
          "invalid step: embeddings do not match the tokens that they stand for");
}

void check_step(const std::vector<Span>& spans, const Capacity& capacity, const InputShape& shape) {
  require(!spans.empty() && spans.size() <= size_t(capacity.step_spans),
          "invalid step: too many spans, or none");
  size_t tokens = 0, outputs = 0;
  for (const Span& span : spans) {
    check_span(span, capacity, shape);
    tokens += span.tokens.size();
    outputs += span.outputs;
    if (!shape.recurrent) continue;
    auto shares_slot = [&](const Span& other) { return other.slot == span.slot; };
    require(span.slot >= 0 && span.slot < capacity.slots &&
                std::count_if(spans.begin(), spans.end(), shares_slot) == 1,
            "invalid step: a slot is shared or out of range");
  }
  require(tokens <= size_t(capacity.step_tokens), "invalid step: too many tokens");
  require(outputs <= size_t(capacity.step_outputs), "invalid step: too many outputs");
}

}  // namespace

Batch::Batch(std::vector<Span> given, const Capacity& capacity, const InputShape& shape)
    : spans(std::move(given)) {
  check_step(spans, capacity, shape);
  for (Path path : {kMatvec, kGemm}) {
    for (Span& span : spans) {
      if (span.is_short() != (path == kMatvec)) continue;
      span.first_row = int(rows.size());
      const float* next = span.embeddings.data();
      for (int i = 0; i < span.count(); ++i) {
        const bool embedded = span.tokens[i] == kEmbedded;
        rows.push_back({&span, i, embedded ? next : nullptr});
        if (embedded) next += shape.hidden;
      }
    }
    if (path == kMatvec) tokens.short_count = int(rows.size());
  }
  // The last token of a prefill chunk goes through the head with the decoded tokens: one pass.
  for (Path path : {kMatvec, kGemm}) {
    for (Span& span : spans) {
      if ((span.outputs <= kShortSpan) != (path == kMatvec)) continue;
      span.first_output = int(output_rows.size());
      for (int i = span.count() - span.outputs; i < span.count(); ++i) {
        output_rows.push_back(span.first_row + i);
      }
    }
    if (path == kMatvec) outputs.short_count = int(output_rows.size());
  }
  tokens.count = int(rows.size());
  outputs.count = int(output_rows.size());
}

}  // namespace pintpot
