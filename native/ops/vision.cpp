#include "ops/vision.h"

#include <string_view>

namespace pintpot {

namespace {

// Rows that meet a matrix together: enough to repay rounding it, and few enough to stay in L3.
constexpr int kPassRows = 768;
constexpr int kTaskOutputs = 4 * kRowGrain;

auto rounded_product(const VisionKernels& vision, std::string_view type) {
  const RoundedProduct* found = std::ranges::find(vision.rounded, type, &RoundedProduct::type);
  return found == std::end(vision.rounded) ? nullptr : found->multiply;
}

size_t whole_lines(size_t bytes) { return (bytes + 63) / 64 * 64; }

}  // namespace

VisionProgram::VisionProgram(const Kernels& kernels, int most_patches, int heads, int head_size,
                             int widest, int threads)
    : kernels_(kernels),
      vision_(*kernels.vision),
      most_patches_(most_patches),
      heads_(heads),
      head_size_(head_size),
      widest_(widest),
      threads_(threads) {
  for (int size : {most_patches, widest}) {
    require(size > 0 && size <= kLargestWidth, "a size of the vision encoder is out of range");
  }
  require(heads > 0 && heads <= 1024 && threads > 0, "there are no heads or threads, or too many");
  require(head_size > 0 && head_size <= kLargestVisionHead && head_size % 2 == 0,
          "the vision encoder's heads are too wide, or odd");
  const size_t rounded_rows = std::min(kPassRows, most_patches) * quantized_bytes(widest);
  shared_bytes_ = whole_lines(std::max(rounded_rows, heads * head_bytes(most_patches)));
  local_bytes_ = whole_lines(
      std::max(product_scratch_bytes(widest), vision_attention_scratch_bytes(head_size)));
}

void VisionProgram::start() { running_.reset(new Running(scratch_bytes(), threads_)); }

ThreadPool& VisionProgram::pool() {
  require(bool(running_), "the vision encoder has not been started");
  return running_->pool;
}

size_t VisionProgram::head_bytes(int patches) const {
  return divide_up(patches, kKeyBlock) * vision_.block_bytes(head_size_);
}

int VisionProgram::rows_in(size_t values, size_t width) const {
  require(width > 0 && values > 0 && values % width == 0 && values / width <= size_t(most_patches_),
          "the rows are not whole, or are too many");
  return int(values / width);
}

void VisionProgram::layer_norm(In x, In weight, In bias, float epsilon, Out out) {
  const size_t width = weight.size();
  require(bias.size() == width && out.size() == x.size() && width <= size_t(widest_),
          "a norm's sizes do not match");
  FlushSubnormals flush;
  pool().for_rows(rows_in(x.size(), width), [&](int row, int) {
    vision_.layer_norm(&x[row * width], weight.data(), bias.data(), epsilon, int(width),
                       &out[row * width]);
  });
}

void VisionProgram::linear(In x, const Weight& weight, In bias, Activation activation, bool add,
                           Out out) {
  const size_t width = weight.columns(), height = weight.rows();
  const int rows = rows_in(x.size(), width);
  require(weight.columns() <= widest_ && bias.size() == height && out.size() == rows * height,
          "a product's sizes do not match");
  require(weight.type().is_float() || weight.type().input[kShort] == kRounded,
          "a vision encoder cannot have weights of this type");
  Matrix matrix = weight.matrix();
  auto multiply = rounded_product(vision_, weight.type().name);
  const bool rounds = multiply || !weight.type().is_float();
  if (rounds) matrix.columns = divide_up(matrix.columns, kGroup) * kGroup;
  if (!multiply) multiply = weight.type().multiply[kLong];

  FlushSubnormals flush;
  Operand operands[kPassRows];
  const int pass_rows = divide_up(rows, divide_up(rows, kPassRows));
  for (int first = 0; first < rows; first += pass_rows) {
    const int count = std::min(pass_rows, rows - first);
    pool().for_rows(count, [&](int row, int thread) {
      const float* input = &x[(first + row) * width];
      operands[row] = {input, &out[(first + row) * height]};
      if (!rounds) return;
      if (matrix.columns > weight.columns()) {
        float* padded = reinterpret_cast<float*>(local(thread));
        std::fill(std::copy_n(input, width, padded), padded + matrix.columns, 0.f);
        input = padded;
      }
      uint8_t* rounded = shared() + row * quantized_bytes(matrix.columns);
      kernels_.quantize[kLong](input, matrix.columns, rounded);
      operands[row].input = rounded;
    });
    // With many threads, narrower tasks keep them all busy.
    const int outputs =
        std::clamp(matrix.rows / (4 * threads_) / kRowGrain * kRowGrain, kRowGrain, kTaskOutputs);
    pool().run(divide_up(matrix.rows, outputs), [&](int task, int thread) {
      const int from = task * outputs, to = std::min(from + outputs, matrix.rows);
      multiply({matrix, from, to, operands, count, add, local(thread)});
    });
    pool().for_rows(count, [&](int row, int) {
      vision_.finish_row(operands[row].output, bias.data(), activation, matrix.rows);
    });
  }
}

void VisionProgram::attention(In qkv, In cos_sin, Out out) {
  const int width = heads_ * head_size_, patches = rows_in(qkv.size(), 3 * width);
  require(out.size() == qkv.size() / 3 && cos_sin.size() == size_t(patches) * head_size_,
          "attention's sizes do not match");
  auto head = [&](int index) {
    const int column = index * head_size_;
    return VisionHead{&qkv[column], cos_sin.data(), shared() + index * head_bytes(patches),
                      &out[column], patches,        width,
                      head_size_};
  };
  FlushSubnormals flush;
  const int blocks = divide_up(patches, kKeyBlock), tasks = divide_up(patches, kQueryTask);
  pool().run(blocks, [&](int block, int) {
    for (int index = 0; index < heads_; ++index) vision_.pack_block(head(index), block);
  });
  // Head by head, so that the threads share one head's keys and values in L3.
  pool().run(heads_ * tasks, [&](int task, int thread) {
    vision_.attend(head(task / tasks), task % tasks * kQueryTask, local(thread));
  });
}

}  // namespace pintpot
