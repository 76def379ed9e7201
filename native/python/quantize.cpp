// pintpot._native.encode and encoded_types
#include "kernels/quantize/table.h"
#include "python/arrays.h"

namespace pintpot {
namespace {

bool encode(const std::string& instruction_set, const std::string& type,
            const Array<float>& weights, const Array<float>& importance,
            const Buffer<uint8_t>& out) {
  for (const Encoder& encoder : *find_kernels(instruction_set).encoders) {
    if (type != encoder.name) continue;
    require(weights.ndim() == 2 && weights.shape(1) % encoder.block_weights == 0,
            "the weights are not rows of whole blocks");
    require(importance.size() == weights.shape(1), "the importance is not one for each column");
    require(out.size() == weights.size() / encoder.block_weights * encoder.block_bytes,
            "the output has the wrong size");
    nb::gil_scoped_release release;
    return encoder.encode(weights.data(), weights.shape(0), weights.shape(1), importance.data(),
                          out.data());
  }
  throw std::invalid_argument("no encoder for " + type);
}

}  // namespace

void bind_encoders(nb::module_& module) {
  module.def("encode", encode, nb::arg("instruction_set"), nb::arg("type"), nb::arg("weights"),
             nb::arg("importance"), nb::arg("out").noconvert());
  module.def("encoded_types", [] {
    std::vector<std::string> names;
    for (const Encoder& encoder : *find_kernels("portable").encoders) names.push_back(encoder.name);
    return names;
  });
}

}  // namespace pintpot
