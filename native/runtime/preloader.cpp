#include "runtime/preloader.h"

#include <algorithm>

#ifndef _WIN32
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace pintpot {
namespace {

using Range = std::span<const uint8_t>;

// These are only hints: if the system refuses them, page faults do the same work later.
#ifndef _WIN32
bool advise(Range range, int advice) {
  const size_t before = reinterpret_cast<uintptr_t>(range.data()) % sysconf(_SC_PAGESIZE);
  return madvise(const_cast<uint8_t*>(range.data()) - before, before + range.size(), advice) == 0;
}
#endif

void prefer_huge_pages([[maybe_unused]] Range range) {
#ifdef MADV_HUGEPAGE
  advise(range, MADV_HUGEPAGE);
#endif
}

void read_in([[maybe_unused]] Range range) {
#ifdef MADV_POPULATE_READ
  if (advise(range, MADV_POPULATE_READ)) return;
#endif
#ifdef MADV_WILLNEED
  advise(range, MADV_WILLNEED);
#endif
}

}  // namespace

Preloader::Preloader(std::vector<Range> ranges) {
  std::sort(ranges.begin(), ranges.end(),
            [](Range a, Range b) { return std::less()(a.data(), b.data()); });
  thread_ = std::thread([this, ranges = std::move(ranges)] {
    constexpr size_t kPiece = 16 << 20;  // small enough that stopping never waits long for a disk
    for (Range range : ranges) prefer_huge_pages(range);
    for (Range range : ranges) {
      for (size_t at = 0; at < range.size() && !stopping_; at += kPiece) {
        read_in(range.subspan(at, std::min(kPiece, range.size() - at)));
      }
    }
  });
}

Preloader::~Preloader() {
  stopping_ = true;
  thread_.join();
}

}  // namespace pintpot
