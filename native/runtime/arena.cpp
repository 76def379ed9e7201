#include "runtime/arena.h"

#include <new>

#include "runtime/check.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <sys/mman.h>
#endif

namespace pintpot {

#ifdef _WIN32
Arena::Arena(size_t bytes) : bytes_(bytes + 1) {
  data_ = (uint8_t*)VirtualAlloc(nullptr, bytes_, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
  if (!data_) throw std::bad_alloc();
}

Arena::~Arena() { VirtualFree(data_, 0, MEM_RELEASE); }
#else
Arena::Arena(size_t bytes) : bytes_(bytes + 1) {
  void* memory = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(memory, bytes_, MADV_HUGEPAGE);
#endif
  data_ = static_cast<uint8_t*>(memory);
}

Arena::~Arena() { munmap(data_, bytes_); }
#endif

size_t ArenaLayout::take_bytes(size_t count, size_t each, size_t size) {
  require(double(count) * each * size + bytes_ < 0x1p52,
          "its buffers are too large for any machine");
  const size_t offset = bytes_;
  bytes_ += (count * each * size + 63) / 64 * 64;
  return offset;
}

}  // namespace pintpot
