#include "runtime/program.h"

#include <chrono>
#include <cstring>
#include <utility>

namespace pintpot {
namespace {

// Pieces are large enough that a page is not worth waking the workers for.
void copy_bytes(const uint8_t* source, uint8_t* target, size_t bytes, ThreadPool& pool) {
  if (source == target) return;
  constexpr size_t kPiece = 2 << 20;
  pool.run(int((bytes + kPiece - 1) / kPiece), [&](size_t piece, int) {
    const size_t at = piece * kPiece;
    std::memcpy(target + at, source + at, std::min(kPiece, bytes - at));
  });
}

void expect_size(size_t found, size_t expected) {
  require(found == expected, "the saved page or slot has the wrong size");
}

}  // namespace

Program::Program(const Kernels& kernels, const Capacity& capacity)
    : kernels_(kernels), capacity_(capacity) {
  for (int size : {capacity.pages, capacity.step_tokens, capacity.step_spans, capacity.threads}) {
    require(size > 0 && size <= kMaxWidth, "a capacity is out of range");
  }
  for (int size : {capacity.slots, capacity.step_outputs}) {
    require(size >= 0 && size <= kMaxWidth, "a capacity is out of range");
  }
}

Value& Program::new_value(int64_t width, bool per_output) {
  require(width > 0 && width <= kMaxWidth, "a layer's width is out of range");
  ranges_.push_back({{int(width), per_output}, entries_.size(), entries_.size(), {}});
  return ranges_.back().value;
}

void Program::set_input(int vocabulary, int hidden) {
  require(input_.vocabulary == 0 || (input_.vocabulary == vocabulary && input_.hidden == hidden),
          "the embedding tables of a program differ in shape");
  input_.vocabulary = vocabulary;
  input_.hidden = hidden;
}

Program::LiveRange& Program::range_of(const Value& value) {
  auto found = std::find_if(ranges_.rbegin(), ranges_.rend(),
                            [&](const LiveRange& range) { return &range.value == &value; });
  require(found != ranges_.rend(), "a value belongs to another program");
  return *found;
}

void Program::append(std::unique_ptr<Op> op, const Recording& recording,
                     const std::vector<const Value*>& touched) {
  for (const Value* value : touched) {
    size_t& last_op = range_of(*value).last_op;
    last_op = std::max(last_op, entries_.size());
  }
  max_page_bytes_ = std::max(max_page_bytes_, page_.bytes());
  shared_bytes_ = std::max(shared_bytes_, recording.shared.bytes());
  local_bytes_ = std::max(local_bytes_, recording.local.bytes());
  entries_.push_back({std::move(op)});
}

void Program::keep(const Value& value) { range_of(value).last_op = SIZE_MAX; }

// Layers repeat their widths, so reusing only the place of an equal value wastes little.
void Program::place_values(ArenaLayout& scratch) {
  std::vector<const LiveRange*> tenants;
  for (LiveRange& range : ranges_) {
    auto vacated = std::find_if(tenants.begin(), tenants.end(), [&](const LiveRange* tenant) {
      return tenant->last_op < range.first_op && tenant->value.width == range.value.width &&
             tenant->value.per_output == range.value.per_output;
    });
    if (vacated == tenants.end()) {
      range.place = scratch.take<float>(range.value.max_rows(capacity_), range.value.width);
      tenants.push_back(&range);
    } else {
      range.place = std::exchange(*vacated, &range)->place;
    }
  }
}

Footprint Program::finish(const Value& result) {
  require(!footprint_, "a pass ends once");
  require(page_.bytes() == max_page_bytes_, "keys and values are stored that nothing attends to");
  keep(result);
  result_ = &result;
  input_.recurrent |= keeps_slots();
  ArenaLayout scratch;
  place_values(scratch);
  shared_ = scratch.take<uint8_t>(shared_bytes_);
  local_ = scratch.take<uint8_t>(capacity_.threads, local_bytes_);
  return *(footprint_ = {page_.bytes(), slot_.bytes(), scratch.bytes()});
}

void Program::start() {
  require(footprint_ && !arena_, "a program starts once, after its recording is finished");
  ArenaLayout whole;
  whole.take<uint8_t>(footprint_->scratch_bytes);
  const auto pages = whole.take<uint8_t>(capacity_.pages, page_.bytes());
  const auto slots = whole.take<uint8_t>(capacity_.slots, slot_.bytes());
  uint8_t* memory = arena_.emplace(whole.bytes()).data();
  pages_ = {pages.in(memory), page_.bytes()};
  slots_ = {slots.in(memory), slot_.bytes()};
  for (LiveRange& range : ranges_) range.value.data = range.place.in(memory);
  journalled_.assign(capacity_.slots, 0);
  pool_.reset(new ThreadPool(capacity_.threads));
}

std::vector<int> Program::run(std::vector<Span> spans, const std::vector<Part>& parts,
                              bool advances) {
  require(pool_ != nullptr, "the program has not started");
  for (const auto& [first, end] : parts) {
    require(first <= end && end <= entries_.size(), "the program has no such part");
  }
  const Batch batch(std::move(spans), capacity_, input_);
  uint8_t* memory = arena_->data();
  const Slices local = {local_.in(memory), local_bytes_};
  const Step step{
      {kernels_, *pool_, local, shared_.in(memory)}, batch, pages_, slots_, journalled_};

  FlushSubnormals flush;
  auto before = std::chrono::steady_clock::now();
  for (const auto& [first, end] : parts) {
    for (Entry& entry : std::span(entries_).subspan(first, end - first)) {
      entry.op->run(step);
      const auto after = std::chrono::steady_clock::now();
      entry.seconds += std::chrono::duration<double>(after - std::exchange(before, after)).count();
    }
  }

  std::vector<int> first_outputs;
  for (const Span& span : batch.spans) {
    if (advances && keeps_slots()) journalled_[span.slot] = std::min(span.count(), kShortSpan);
    first_outputs.push_back(span.first_output);
  }
  return first_outputs;
}

ThreadPool& Program::pool() const {
  require(pool_ != nullptr, "the program has not started");
  return *pool_;
}

uint8_t* Program::page_at(int page) const {
  require(pool_ != nullptr, "the program has not started");
  require(page >= 0 && page < capacity_.pages, "no such page or slot");
  return pages_[page];
}

uint8_t* Program::slot_at(int slot) const {
  require(pool_ != nullptr, "the program has not started");
  require(slot >= 0 && slot < capacity_.slots, "no such page or slot");
  return slots_[slot];
}

void Program::copy_page(int source, int target) {
  copy_bytes(page_at(source), page_at(target), pages_.bytes, *pool_);
}

void Program::copy_slot(int source, int target) {
  if (!keeps_slots()) return;
  copy_bytes(slot_at(source), slot_at(target), slots_.bytes, *pool_);
  journalled_[target] = journalled_[source];
}

void Program::export_page(int page, std::span<uint8_t> out) const {
  expect_size(out.size(), page_.bytes());
  copy_bytes(page_at(page), out.data(), pages_.bytes, *pool_);
}

void Program::import_page(int page, std::span<const uint8_t> data) {
  expect_size(data.size(), page_.bytes());
  copy_bytes(data.data(), page_at(page), pages_.bytes, *pool_);
}

void Program::export_slot(int slot, std::span<uint8_t> out) const {
  if (!keeps_slots()) return;
  expect_size(out.size(), slot_.bytes() + 1);
  const size_t at = journal_byte();
  copy_bytes(slot_at(slot), out.data(), at, *pool_);
  out[at] = uint8_t(journalled_[slot]);
  std::copy_n(slot_at(slot) + at, slots_.bytes - at, out.begin() + at + 1);
}

// The journal's length is all that an address depends on: the rest of a slot is floats.
void Program::import_slot(int slot, std::span<const uint8_t> data) {
  if (!keeps_slots()) return;
  expect_size(data.size(), slot_.bytes() + 1);
  const size_t at = journal_byte();
  const int journalled = data[at];
  require(journalled <= kShortSpan, "the saved slot is damaged");
  copy_bytes(data.data(), slot_at(slot), at, *pool_);
  std::ranges::copy(data.subspan(at + 1), slot_at(slot) + at);
  journalled_[slot] = journalled;
}

void Program::rewind(int slot, int tokens) {
  if (!keeps_slots()) return;
  require(slot >= 0 && size_t(slot) < journalled_.size(), "no such slot");
  require(tokens >= 0 && tokens <= journalled_[slot], "the slot cannot be rewound so far");
  journalled_[slot] -= tokens;
}

std::map<std::string, double> Program::take_profile() {
  std::map<std::string, double> seconds;
  for (Entry& entry : entries_) seconds[entry.op->name()] += std::exchange(entry.seconds, 0);
  return seconds;
}

}  // namespace pintpot
