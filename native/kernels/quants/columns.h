// Reading a block of kLanes rows at once, so that each lane of a vector belongs to one row.
//
// A dot product then needs no horizontal sum, and one FMA scales a group of every row.
#pragma once

#include <array>
#include <utility>

#include "kernels/table.h"

namespace pintpot::ISA {

constexpr int kGroupWords = kGroup / 4;

// One group of each row. The second scale and offset are for sub-blocks of 16.
struct ColumnGroup {
  Words codes[kGroupWords];
  Floats scales[2], offsets[2];
};

// In each 16 bytes, elements from a and b in turn: those of their first halves, or the later ones.
template <class Element, bool kLater>
INLINE Words zip(Words a, Words b) {
  typedef Element Vector __attribute__((vector_size(sizeof(Words))));
  constexpr int kCount = sizeof(Words) / sizeof(Element), kEach = 16 / sizeof(Element);
  return [&]<int... i>(std::integer_sequence<int, i...>) INLINED {
    return Words(
        SHUFFLE(Vector(a), Vector(b),
                (i % 2 * kCount + i / kEach * kEach + (kLater * kEach + i % kEach) / 2)...));
  }(std::make_integer_sequence<int, kCount>());
}

class Columns {
 public:
  // Six registers address every row. Left to itself, GCC works out all the addresses and spills
  // them.
  INLINE Columns(const uint8_t* first, size_t stride) : one_(stride), three_(3 * stride) {
    asm volatile("" : "+r"(one_), "+r"(three_));
    UNROLL for (const uint8_t*& four : fours_) {
      four = std::exchange(first, first + 4 * stride);
      asm volatile("" : "+r"(four));
    }
  }

  INLINE const uint8_t* row(int r) const {
    return fours_[r / 4] + (r % 4 == 3 ? three_ : r % 4 * one_);
  }

  // The four words from byte `at` of each row.
  LOOP std::array<Words, 4> words(size_t at) const {
    auto quads = [&](int r) INLINED {
      return load_quads([&](int four) INLINED { return row(4 * four + r) + at; });
    };
    const Words a = quads(0), b = quads(1), c = quads(2), d = quads(3);
    const Words low_ab = zip<uint32_t, false>(a, b), low_cd = zip<uint32_t, false>(c, d);
    const Words high_ab = zip<uint32_t, true>(a, b), high_cd = zip<uint32_t, true>(c, d);
    return {zip<uint64_t, false>(low_ab, low_cd), zip<uint64_t, true>(low_ab, low_cd),
            zip<uint64_t, false>(high_ab, high_cd), zip<uint64_t, true>(high_ab, high_cd)};
  }

  INLINE void read_group(size_t at, Words (&out)[kGroupWords]) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const auto four = words(at + 16 * half);
      UNROLL for (int i = 0; i < 4; ++i) out[4 * half + i] = four[i];
    }
  }

 private:
  const uint8_t* fours_[kLanes / 4];
  size_t one_, three_;
};

// The float16 in each word's low half.
LOOP Floats low_halves(Words words) {
  using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
  const Halves halves = __builtin_convertvector(words, Halves);
  return load_f16(reinterpret_cast<const uint8_t*>(&halves));
}

INLINE Ints field(Words words, int from, int width) {
  return Ints(words >> from & ((1u << width) - 1));
}

INLINE Floats as_floats(Ints x) { return __builtin_convertvector(x, Floats); }

}  // namespace pintpot::ISA
