// The bindings that attach scales, a bias or an importance matrix to a weight, and that repack one.
#include "python/arrays.h"

namespace pintpot {

void bind_weights(nb::module_& module) {
  module.def("with_scales", [](Weight weight, const Array<float>& values, int rows, int columns) {
    weight.set_scales(view(values), rows, columns);
    return weight;
  });
  module.def("with_bias", [](Weight weight, const Array<float>& values) {
    weight.set_bias(view(values), std::make_shared<Array<float>>(values));
    return weight;
  });
  // With no conversion: sums in a converted copy would be lost.
  module.def(
      "with_importance",
      [](Weight weight, Buffer<double> squares, Buffer<int64_t> uses) {
        const auto owner =
            std::make_shared<std::pair<Buffer<double>, Buffer<int64_t>>>(squares, uses);
        weight.set_importance({view(squares), view(uses), owner});
        return weight;
      },
      nb::arg(), nb::arg().noconvert(), nb::arg().noconvert());
  auto repack = [](const Array<uint8_t>& stored, const Array<int8_t>& codebook,
                   const Buffer<uint8_t>& out) {
    const Kernels& kernels = *usable_kernels().front();
    const WeightKernels& from = find_weight_type(kernels, "IQ3_S");
    const WeightKernels& to = find_weight_type(kernels, "IQ3_S_NIBBLES");
    const size_t blocks = stored.size() / from.block_bytes;
    require(codebook.size() == size_t(from.codebook_bytes), "a codebook has the wrong size");
    require(stored.size() == blocks * from.block_bytes && out.size() == blocks * to.block_bytes,
            "the copy has the wrong size");
    nb::gil_scoped_release release;
    kernels.repack_iq3_s(stored.data(), codebook.data(), blocks, out.data());
  };
  module.def("repack_iq3_s", repack, nb::arg(), nb::arg(), nb::arg().noconvert());
}

}  // namespace pintpot
