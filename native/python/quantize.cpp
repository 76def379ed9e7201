// pintpot._native.encode and encoded_types
#include "kernels/quantize/table.h"
#include "python/arrays.h"

namespace pintpot {
namespace {

bool quantize(const std::string& instruction_set, const std::string& type,
              const Array<float>& weights, const Array<float>& importance,
              const Buffer<uint8_t>& out) {
  for (const Quantizer& quantizer : *find_kernels(instruction_set).quantizers) {
    if (type != quantizer.name) continue;
    require(weights.ndim() == 2 && weights.shape(1) % quantizer.block_weights == 0,
            "the weights are not rows of whole blocks");
    require(importance.size() == weights.shape(1), "the importance is not one for each column");
    require(out.size() == weights.size() / quantizer.block_weights * quantizer.block_bytes,
            "the output has the wrong size");
    nb::gil_scoped_release release;
    return quantizer.quantize(weights.data(), weights.shape(0), weights.shape(1), importance.data(),
                              out.data());
  }
  throw std::invalid_argument("no quantizer for " + type);
}

}  // namespace

void bind_quantize(nb::module_& module) {
  module.def("encode", quantize, nb::arg("instruction_set"), nb::arg("type"), nb::arg("weights"),
             nb::arg("importance"), nb::arg("out").noconvert());
  module.def("encoded_types", [] {
    std::vector<std::string> names;
    for (const Quantizer& quantizer : *find_kernels("portable").quantizers)
      names.push_back(quantizer.name);
    return names;
  });
}

}  // namespace pintpot
