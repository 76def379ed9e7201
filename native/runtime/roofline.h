#pragma once

#include "kernels/table.h"

namespace pintpot {

// The best of `rounds` reads of `bytes` of memory, in bytes a second.
double read_bandwidth(const Kernels& kernels, int threads, size_t bytes, int rounds);

// The best of `rounds` runs of float32 multiply-adds, in products a second.
double multiply_rate(const Kernels& kernels, int threads, int rounds);

}  // namespace pintpot
