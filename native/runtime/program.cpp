#include "runtime/program.h"

#include <chrono>
#include <cstring>
#include <utility>

namespace pintpot {
namespace {

void copy_part(const Parts& parts, int count, int source, int target, ThreadPool& pool) {
  require(source >= 0 && source < count && target >= 0 && target < count, "no such page or slot");
  if (source == target) return;
  constexpr size_t kPiece = 1 << 20;
  pool.run(int((parts.bytes + kPiece - 1) / kPiece), [&](size_t piece, int) {
    const size_t at = piece * kPiece;
    std::memcpy(parts[target] + at, parts[source] + at, std::min(kPiece, parts.bytes - at));
  });
}

}  // namespace

Program::Program(const Kernels& kernels, const Capacity& capacity)
    : kernels_(kernels), capacity_(capacity) {
  for (int size : {capacity.pages, capacity.step_tokens, capacity.step_spans, capacity.threads}) {
    require(size > 0 && size <= kLargestWidth, "a capacity is out of range");
  }
  for (int size : {capacity.slots, capacity.step_outputs}) {
    require(size >= 0 && size <= kLargestWidth, "a capacity is out of range");
  }
}

Value& Program::new_value(int64_t width, bool per_output) {
  require(width > 0 && width <= kLargestWidth, "a layer's width is out of range");
  lives_.push_back({{int(width), per_output}, entries_.size(), entries_.size(), {}});
  return lives_.back().value;
}

void Program::set_input(int vocabulary, int hidden) {
  require(input_.vocabulary == 0, "a pass has one embedding table");
  input_.vocabulary = vocabulary;
  input_.hidden = hidden;
}

Program::Life& Program::life_of(const Value& value) {
  auto found = std::find_if(lives_.rbegin(), lives_.rend(),
                            [&](const Life& life) { return &life.value == &value; });
  require(found != lives_.rend(), "a value belongs to another program");
  return *found;
}

void Program::append(std::unique_ptr<Op> op, const Recording& recording,
                     const std::vector<const Value*>& touched) {
  for (const Value* value : touched) life_of(*value).last_op = entries_.size();
  shared_bytes_ = std::max(shared_bytes_, recording.shared.bytes());
  local_bytes_ = std::max(local_bytes_, recording.local.bytes());
  entries_.push_back({std::move(op)});
}

// Layers repeat their widths, so reusing only the place of an equal value wastes little.
void Program::place_values(Extent& scratch) {
  std::vector<const Life*> tenants;
  for (Life& life : lives_) {
    auto vacated = std::find_if(tenants.begin(), tenants.end(), [&](const Life* tenant) {
      return tenant->last_op < life.first_op && tenant->value.width == life.value.width &&
             tenant->value.per_output == life.value.per_output;
    });
    if (vacated == tenants.end()) {
      life.place = scratch.take<float>(life.value.most_rows(capacity_), life.value.width);
      tenants.push_back(&life);
    } else {
      life.place = std::exchange(*vacated, &life)->place;
    }
  }
}

Footprint Program::finish(const Value& logits) {
  require(!footprint_ && logits.per_output, "a pass ends once, with a row for each output");
  life_of(logits).last_op = entries_.size();
  logits_ = &logits;
  input_.recurrent = slot_.bytes() > 0;
  Extent scratch;
  place_values(scratch);
  shared_ = scratch.take<uint8_t>(shared_bytes_);
  local_ = scratch.take<uint8_t>(capacity_.threads, local_bytes_);
  return *(footprint_ = {page_.bytes(), slot_.bytes(), scratch.bytes()});
}

void Program::start() {
  require(footprint_ && !arena_, "a program starts once, after its recording is finished");
  Extent whole;
  whole.take<uint8_t>(footprint_->scratch_bytes);
  const auto pages = whole.take<uint8_t>(capacity_.pages, page_.bytes());
  const auto slots = whole.take<uint8_t>(capacity_.slots, slot_.bytes());
  uint8_t* memory = arena_.emplace(whole.bytes()).data();
  pages_ = {pages.in(memory), page_.bytes()};
  slots_ = {slots.in(memory), slot_.bytes()};
  for (Life& life : lives_) life.value.data = life.place.in(memory);
  journalled_.assign(capacity_.slots, 0);
  pool_.reset(new ThreadPool(capacity_.threads));
}

std::vector<int> Program::run(std::vector<Span> spans) {
  require(pool_ != nullptr, "the program has not started");
  const Batch batch(std::move(spans), capacity_, input_);
  uint8_t* memory = arena_->data();
  const Parts local = {local_.in(memory), local_bytes_};
  const Step step{kernels_, *pool_, batch, pages_, slots_, local, shared_.in(memory), journalled_};

  FlushSubnormals flush;
  auto before = std::chrono::steady_clock::now();
  for (Entry& entry : entries_) {
    entry.op->run(step);
    const auto after = std::chrono::steady_clock::now();
    entry.seconds += std::chrono::duration<double>(after - std::exchange(before, after)).count();
  }

  std::vector<int> first_outputs;
  for (const Span& span : batch.spans) {
    if (input_.recurrent) journalled_[span.slot] = std::min(span.count(), kShortSpan);
    first_outputs.push_back(span.first_output);
  }
  return first_outputs;
}

void Program::copy_page(int source, int target) {
  require(pool_ != nullptr, "the program has not started");
  copy_part(pages_, capacity_.pages, source, target, *pool_);
}

void Program::copy_slot(int source, int target) {
  require(pool_ != nullptr, "the program has not started");
  if (!input_.recurrent) return;
  copy_part(slots_, capacity_.slots, source, target, *pool_);
  journalled_[target] = journalled_[source];
}

void Program::rewind(int slot, int tokens) {
  if (!input_.recurrent) return;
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
