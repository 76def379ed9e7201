#pragma once

#include "kernels/table.h"

namespace pintpot {

// The best of `rounds` reads of `bytes` of memory, in bytes a second.
double read_bandwidth(const Kernels& kernels, int threads, size_t bytes, int rounds);

}  // namespace pintpot
