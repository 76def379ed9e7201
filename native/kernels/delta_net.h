// The gated delta rule, in one pass over the state for each token.
//
// With S the state after the previous token, and g, b this token's decay and beta:
//
//   delta = b (v - g S'k)      out = g S'q + (k . q) delta      next S = g S + k delta'
//
// The first two need only S, so the last is put off, and done while the next token reads S.
#pragma once

#include "kernels/elementwise.h"

namespace pintpot::ISA {

inline void convolve(const float* const* inputs, const float* weights, size_t stride, int taps,
                     int count, float* out) {
  for (int at = 0; at < count; at += kLanes) {
    Floats total = {};
    for (int tap = 0; tap < taps; ++tap) {
      total = fma(load<Floats>(inputs[tap] + at), load<Floats>(weights + tap * stride + at), total);
    }
    store(out + at, gated(total, total));
  }
}

// A strip is kGroup columns of the state: it stays in L1 for a whole span.
constexpr int kStripVectors = kGroup / kLanes;

struct Update {
  const float* key;
  float decay;
  Floats delta[kStripVectors];
};

struct Readout {
  Floats by_key[kStripVectors], by_query[kStripVectors];
};

// Writes the updated strip to `to`, and reads it out. A cold one has yet to come from memory.
template <bool kCold>
INLINE Readout advance(const float* from, float* to, int size, const Update& update,
                       const float* key, const float* query) {
  Readout out = {};
  for (int i = 0; i < size; ++i, from += kGroup, to += kGroup) {
    if (kCold) prefetch_block<4 * kGroup>(from, kPrefetchAhead);
    const Floats written = splat<Floats>(update.key[i]);
    const Floats k = splat<Floats>(key[i]), q = splat<Floats>(query[i]);
    UNROLL for (int v = 0; v < kStripVectors; ++v) {
      const Floats s =
          fma(written, update.delta[v], load<Floats>(from + v * kLanes) * update.decay);
      store(to + v * kLanes, s);
      out.by_key[v] = fma(k, s, out.by_key[v]);
      out.by_query[v] = fma(q, s, out.by_query[v]);
    }
  }
  return out;
}

inline void delta_scan(const DeltaScan& scan) {
  const size_t size = scan.size, entry_floats = journal_entry_floats(size);
  const int kept = min(scan.tokens, kShortSpan), committed = scan.tokens - kept;
  float* const spare_strip = scan.scratch;
  float* const latest = spare_strip + size * kGroup;
  float* const overlaps = latest + entry_floats;

  auto journalled = [&](const float* entry, size_t column) {
    Update update = {entry, entry[2 * size], {}};
    std::memcpy(update.delta, entry + size + column, sizeof update.delta);
    return update;
  };
  // Empty the journal, but for its latest entry, which is applied as the first token reads.
  for (int i = 0; i + 1 < scan.pending; ++i) {
    for (size_t column = 0; column < size; column += kGroup) {
      float* strip = scan.state + column * size;
      const Update update = journalled(scan.journal + i * entry_floats, column);
      advance<true>(strip, strip, size, update, update.key, update.key);
    }
  }
  if (scan.pending) {
    std::memcpy(latest, scan.journal + (scan.pending - 1) * entry_floats, 4 * entry_floats);
  } else {
    std::memset(latest, 0, 4 * entry_floats);
    latest[2 * size] = 1;
  }
  for (int t = 0; t < scan.tokens; ++t) {
    overlaps[t] = dot(scan.keys + t * size, scan.queries + t * size, size);
  }

  for (size_t column = 0; column < size; column += kGroup) {
    float* strip = scan.state + column * size;
    Update update = journalled(latest, column);
    for (int t = 0; t < scan.tokens; ++t) {
      const float *key = scan.keys + t * size, decay = scan.decays[t];
      float* to = t <= committed ? strip : spare_strip;
      const float* query = scan.queries + t * size;
      const Readout read = t ? advance<false>(strip, to, size, update, key, query)
                             : advance<true>(strip, to, size, update, key, query);
      strip = to;
      update.key = key;
      update.decay = decay;
      UNROLL for (int v = 0; v < kStripVectors; ++v) {
        const size_t at = column + v * kLanes;
        const Floats value = load<Floats>(scan.values + t * size + at);
        update.delta[v] = (value - read.by_key[v] * decay) * scan.betas[t];
        store(scan.values + t * size + at,
              read.by_query[v] * decay + update.delta[v] * overlaps[t]);
      }
      if (t < committed) continue;
      float* entry = scan.journal + (t - committed) * entry_floats;
      std::memcpy(entry + column, key + column, 4 * kGroup);
      std::memcpy(entry + size + column, update.delta, sizeof update.delta);
      entry[2 * size] = decay;
    }
  }
}

}  // namespace pintpot::ISA
