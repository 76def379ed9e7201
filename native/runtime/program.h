// A forward pass, recorded once as a list of operations and replayed for every step. Row counts,
// lengths and page tables are read from the batch, so one recording serves every shape.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "runtime/fork_safe.h"
#include "runtime/op.h"

namespace pintpot {

struct Footprint {
  size_t page_bytes, slot_bytes, scratch_bytes;
};

class Program {
 public:
  Program(const Kernels& kernels, const Capacity& capacity);

  const Kernels& kernels() const { return kernels_; }
  const Capacity& capacity() const { return capacity_; }

  // Recording. `touched` is every value that the operation reads or writes.
  Value& new_value(int64_t width, bool per_output);
  void set_input(int vocabulary, int hidden);
  template <class SomeOp, class... Arguments>
  SomeOp& record(const std::vector<const Value*>& touched, Arguments&&... arguments) {
    require(!footprint_, "the recording is finished");
    Recording recording{kernels_, capacity_, page_, slot_, {}, {}};
    auto op = std::make_unique<SomeOp>(recording, std::forward<Arguments>(arguments)...);
    SomeOp& recorded = *op;
    append(std::move(op), recording, touched);
    return recorded;
  }
  size_t size() const { return entries_.size(); }
  // No later value takes its memory.
  void keep(const Value& value);
  // For the first layers of a recurrent model: check spans' slots, even if these layers keep none.
  void expect_slots() { input_.recurrent = true; }
  // Ends the recording and places the values, allocating nothing.
  Footprint finish(const Value& result);

  // Running. One thread at a time.
  void start();
  // Runs the operations in each part, from its first up to its second, and returns each span's
  // first row among the outputs. Unless it `advances` the slots, they must not write to slots.
  using Part = std::pair<size_t, size_t>;
  std::vector<int> run(std::vector<Span> spans, const std::vector<Part>& parts, bool advances);
  const Value& result() const { return *result_; }
  void copy_page(int source, int target);
  void copy_slot(int source, int target);
  void rewind(int slot, int tokens);
  // A page as it lies in memory. A slot likewise, with one more byte after the model's own
  // state: the length of its journal.
  void export_page(int page, std::span<uint8_t> out) const;
  void import_page(int page, std::span<const uint8_t> data);
  void export_slot(int slot, std::span<uint8_t> out) const;
  void import_slot(int slot, std::span<const uint8_t> data);
  // Seconds in each kind of operation since the last call.
  std::map<std::string, double> take_profile();

 protected:
  // What later operations keep in a slot is exported after the journal's length.
  void end_model_slot() { model_slot_bytes_ = slot_.bytes(); }
  // The next operation that keeps something in the pages shares the place of this call's.
  template <class Record>
  void share_pages(Record&& record) {
    const ArenaLayout before = page_;
    record();
    page_ = before;
  }
  const InputShape& input() const { return input_; }
  ThreadPool& pool() const;
  uint8_t* slot_at(int slot) const;
  int journalled(int slot) const { return journalled_.at(slot); }

 private:
  struct Entry {
    std::unique_ptr<Op> op;
    double seconds = 0;
  };
  struct LiveRange {
    Value value;
    size_t first_op, last_op;
    Region<float> place;
  };

  void append(std::unique_ptr<Op> op, const Recording& recording,
              const std::vector<const Value*>& touched);
  LiveRange& range_of(const Value& value);
  void place_values(ArenaLayout& scratch);
  bool keeps_slots() const { return slot_.bytes() > 0; }
  size_t journal_byte() const { return model_slot_bytes_.value_or(slot_.bytes()); }
  uint8_t* page_at(int page) const;

  const Kernels& kernels_;
  const Capacity capacity_;
  InputShape input_;
  std::vector<Entry> entries_;
  std::deque<LiveRange> ranges_;
  const Value* result_ = nullptr;
  ArenaLayout page_, slot_;
  std::optional<size_t> model_slot_bytes_;
  size_t max_page_bytes_ = 0;
  size_t shared_bytes_ = 0, local_bytes_ = 0;
  Region<uint8_t> shared_, local_;
  std::optional<Footprint> footprint_;

  std::optional<Arena> arena_;
  ForkSafePtr<ThreadPool> pool_;
  Slices pages_, slots_;
  std::vector<int> journalled_;
};

}  // namespace pintpot
