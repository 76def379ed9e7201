// Memory that is sized before it is allocated.
#pragma once

#include <cstddef>
#include <cstdint>

namespace pintpot {

// Zeroed memory in huge pages where the system has them. It takes no RAM until it is written.
class Arena {
 public:
  explicit Arena(size_t bytes);
  Arena(const Arena&) = delete;
  ~Arena();

  uint8_t* data() const { return data_; }

 private:
  size_t bytes_;
  uint8_t* data_;
};

// A place in an arena that may not exist yet.
template <class T>
struct Region {
  size_t offset = 0;

  T* in(uint8_t* arena) const { return reinterpret_cast<T*>(arena + offset); }
};

// Hands out regions one after another, each on its own cache line.
class ArenaLayout {
 public:
  // Room for `count` times `each` values. Refuses sizes that could overflow.
  template <class T>
  Region<T> take(size_t count, size_t each = 1) {
    return {take_bytes(count, each, sizeof(T))};
  }

  size_t bytes() const { return bytes_; }

 private:
  size_t take_bytes(size_t count, size_t each, size_t size);

  size_t bytes_ = 0;
};

}  // namespace pintpot
