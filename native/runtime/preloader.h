// Reads mapped weights in on a thread of its own, in file order and in huge pages where it can.
// Left to page faults, a cold start would seek for each expert, and map it in small pages for good.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <thread>
#include <vector>

namespace pintpot {

class Preloader {
 public:
  explicit Preloader(std::vector<std::span<const uint8_t>> ranges);
  ~Preloader();

 private:
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace pintpot
