// pintpot._native.scaled and observed: a weight with more than its bytes.
#include "python/arrays.h"

namespace pintpot {

void bind_weights(nb::module_& module) {
  module.def("scaled", [](Weight weight, const Array<float>& values, int rows, int columns) {
    weight.set_scales(view(values), rows, columns);
    return weight;
  });
  // With no conversion: sums in a converted copy would be lost.
  module.def(
      "observed",
      [](Weight weight, Buffer<double> squares, Buffer<int64_t> uses) {
        const auto owner =
            std::make_shared<std::pair<Buffer<double>, Buffer<int64_t>>>(squares, uses);
        weight.observe({view(squares), view(uses), owner});
        return weight;
      },
      nb::arg(), nb::arg().noconvert(), nb::arg().noconvert());
}

}  // namespace pintpot
