// What an operation is given when it is recorded, and when it runs.
#pragma once

#include <vector>

#include "runtime/arena.h"
#include "runtime/batch.h"
#include "runtime/check.h"
#include "runtime/thread_pool.h"

namespace pintpot {

// Far above any real model's widths and counts, and low enough that their sums fit an int.
constexpr int kMaxWidth = 1 << 24;

// Activations: [rows][width] floats. Values that are never alive together share memory.
struct Value {
  int width;
  bool per_output;  // one row for each output, not for each token
  float* data = nullptr;

  float* row(int index) const { return data + size_t(index) * width; }
  int max_rows(const Capacity& capacity) const {
    return per_output ? capacity.step_outputs : capacity.step_tokens;
  }
};

// An operation's constructor checks its shapes, and takes the memory that it will need from here.
struct Recording {
  const Kernels& kernels;
  const Capacity& capacity;
  ArenaLayout &page, &slot;   // kept between steps
  ArenaLayout shared, local;  // scratch, for all threads and for each; the next operation reuses it
};

// `count` equal parts of an arena: pages, slots, or the threads' scratch.
struct Slices {
  uint8_t* first = nullptr;
  size_t bytes = 0;

  uint8_t* operator[](int index) const { return first + index * bytes; }
};

// The kernels, threads and scratch space that an operation runs with.
struct Workspace {
  const Kernels& kernels;
  ThreadPool& pool;
  Slices local;
  uint8_t* shared;
};

struct Step : Workspace {
  const Batch& batch;
  Slices pages, slots;
  const std::vector<int>& journalled;  // for each slot, the tokens that its journal holds

  const RowSet& rows_of(const Value& value) const {
    return value.per_output ? batch.outputs : batch.tokens;
  }
};

class Op {
 public:
  virtual ~Op() = default;
  virtual const char* name() const = 0;
  virtual void run(const Step& step) = 0;
};

}  // namespace pintpot
