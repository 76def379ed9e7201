// Where a layer with a window keeps its pages: a ring in the slot. See `ring_pages` in ops.py.
#pragma once

#include <algorithm>

#include "runtime/op.h"

namespace pintpot {

class WindowRing {
 public:
  WindowRing(Recording& recording, int window, size_t page_bytes)
      : pages_(divide_up(window + kShortSpan - 2, kPageTokens) + 1), page_bytes_(page_bytes) {
    const Capacity& capacity = recording.capacity;
    ring_ = recording.slot.take<uint8_t>(pages_, page_bytes);
    staging_ = recording.shared.take<uint8_t>(
        capacity.step_tokens / kPageTokens + capacity.step_spans, page_bytes);
  }

  // Where one of the sequence's pages is, between `begin` and `end`.
  uint8_t* page(const Step& step, const Span& span, int page) const {
    return page < first_staged(span) ? in_ring(step, span, page) : staged(step, span, page);
  }

  // A last page is copied whole, and other operations' leftovers must not be saved with the slot.
  void begin(const Step& step) const {
    for (const Span& span : step.batch.spans) {
      if (last_page(span) < first_staged(span)) continue;
      std::fill_n(staged(step, span, last_page(span)), page_bytes_, 0);
    }
  }

  void end(const Step& step) const {
    for (const Span& span : step.batch.spans) {
      const int count = std::min(last_page(span) + 1 - first_staged(span), pages_);
      if (count == 0) continue;
      step.pool.run(count, [&](int i, int) {
        const int page = last_page(span) - i;
        std::copy_n(staged(step, span, page), page_bytes_, in_ring(step, span, page));
      });
    }
  }

 private:
  static int last_page(const Span& span) { return (span.start + span.count() - 1) / kPageTokens; }

  // The first page that the span writes to scratch space. A short one writes only to the ring.
  static int first_staged(const Span& span) {
    return (span.count() > kShortSpan ? span.start / kPageTokens : last_page(span)) + 1;
  }

  uint8_t* in_ring(const Step& step, const Span& span, int page) const {
    return ring_.in(step.slots[span.slot]) + page % pages_ * page_bytes_;
  }

  // Each span has a page for every 64 of its rows, and one more.
  uint8_t* staged(const Step& step, const Span& span, int page) const {
    const size_t own = span.first_row / kPageTokens + (&span - step.batch.spans.data());
    return staging_.in(step.shared) + (own + page - first_staged(span)) * page_bytes_;
  }

  const int pages_;
  const size_t page_bytes_;
  Region<uint8_t> ring_, staging_;
};

}  // namespace pintpot
