#include "ops/vision.h"

#include <string_view>

namespace pintpot {

namespace {

// Rows that meet a matrix together: enough to repay unpacking it, and few enough to stay in L3.
constexpr int kPassRows = 768;
constexpr int kTaskOutputs = 3 * kRowGrain;

auto find_int16_matmul(const VisionKernels& vision, std::string_view type) {
  const Int16Matmul* found = std::ranges::find(vision.int16_matmul, type, &Int16Matmul::type);
  return found == std::end(vision.int16_matmul) ? nullptr : found->multiply;
}

size_t whole_lines(size_t bytes) { return (bytes + 63) / 64 * 64; }

}  // namespace

VisionProgram::VisionProgram(const Kernels& kernels, int max_patches, int heads, int head_size,
                             int max_columns, int threads)
    : kernels_(kernels),
      vision_(*kernels.vision),
      max_patches_(max_patches),
      heads_(heads),
      head_size_(head_size),
      max_columns_(max_columns),
      threads_(threads) {
  for (int size : {max_patches, max_columns}) {
    require(size > 0 && size <= kMaxWidth, "a size of the vision encoder is out of range");
  }
  require(heads > 0 && heads <= 1024 && threads > 0, "there are no heads or threads, or too many");
  require(head_size > 0 && head_size <= kMaxVisionHeadSize && head_size % 2 == 0,
          "the vision encoder's heads are too wide, or odd");
  const size_t rounded_rows = std::min(kPassRows, max_patches) * quantized_bytes(max_columns);
  shared_bytes_ = whole_lines(std::max(rounded_rows, heads * head_bytes(max_patches)));
  local_bytes_ = whole_lines(
      std::max(matmul_scratch_bytes(max_columns), vision_attention_scratch_bytes(head_size)));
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
  require(width > 0 && values > 0 && values % width == 0 && values / width <= size_t(max_patches_),
          "the rows are not whole, or are too many");
  return int(values / width);
}

void VisionProgram::layer_norm(In x, In weight, In bias, float epsilon, Out out) {
  const size_t width = weight.size();
  require(bias.size() == width && out.size() == x.size() && width <= size_t(max_columns_),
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
  require(weight.columns() <= max_columns_ && bias.size() == height && out.size() == rows * height,
          "a product's sizes do not match");
  require(!weight.type().scales_blocks && weight.type().input[kGemm] != kRotated,
          "a vision encoder cannot have weights of this type");
  Matrix matrix = weight.matrix();
  auto multiply = find_int16_matmul(vision_, weight.type().name);
  const InputFormat format = multiply ? kInt16 : weight.type().input[kGemm];
  const bool quantizes = format != kFloats;
  if (quantizes) matrix.columns = divide_up(matrix.columns, kGroup) * kGroup;
  if (!multiply) multiply = weight.type().multiply[kGemm];

  FlushSubnormals flush;
  Operand operands[kPassRows];
  const int pass_rows = divide_up(rows, divide_up(rows, kPassRows));
  for (int first = 0; first < rows; first += pass_rows) {
    const int count = std::min(pass_rows, rows - first);
    pool().for_rows(count, [&](int row, int thread) {
      const float* input = &x[(first + row) * width];
      operands[row] = {input, &out[(first + row) * height]};
      if (!quantizes) return;
      if (matrix.columns > weight.columns()) {
        float* padded = reinterpret_cast<float*>(local(thread));
        std::fill(std::copy_n(input, width, padded), padded + matrix.columns, 0.f);
        input = padded;
      }
      uint8_t* rounded = shared() + row * quantized_bytes(matrix.columns);
      kernels_.quantize[kGemm][format](input, matrix.columns, rounded);
      operands[row].input = rounded;
    });
    // With many threads, narrower tasks keep them all busy.
    const int outputs = format == kInt8
                            ? kGemmRows
                            : std::clamp(matrix.rows / (4 * threads_) / kRowGrain * kRowGrain,
                                         kRowGrain, kTaskOutputs);
    pool().run(divide_up(matrix.rows, outputs), [&](int task, int thread) {
      const int from = task * outputs, to = std::min(from + outputs, matrix.rows);
      multiply({matrix, from, to, operands, count, add, local(thread)});
    });
    pool().for_rows(count, [&](int row, int) {
      vision_.bias_activation(operands[row].output, bias.data(), activation, matrix.rows);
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
